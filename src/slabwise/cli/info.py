"""``slabwise info``."""

from typing import Any

import click

import slabwise as sw
from slabwise.cli.options import Report, data_command
from slabwise.cli.reports import model_report, tensor_report


@click.command()
@click.argument("path")
@click.option("--verify", is_flag=True, help="Read every chunk, and check its checksum.")
@data_command
def info(path: str, verify: bool, engine: Any) -> Report:
    """Show what the store at PATH holds: a tensor, a model or a checkpoint."""
    from slabwise.store.header import read_header
    from slabwise.store.location import locate
    from slabwise.store.tensor import TENSOR_KINDS

    header = read_header(locate(path))
    if header["kind"] in TENSOR_KINDS:
        tensor = sw.open_tensor(path)
        if verify:
            tensor.verify()
        report = tensor_report(tensor)
        missing = f", and {header['n_missing']:,} cells are NaN" if header["n_missing"] else ""
        text = f"{report.text}\n  norm: {header['norm']:.9g}{missing}"
        report = Report(
            text, report.fields | {name: header[name] for name in ("norm", "n_missing")}
        )
    else:
        report = model_report(sw.load_model(path))  # which checks every chunk
    if verify:
        return Report(
            f"{report.text}\nEvery checksum is right.", report.fields | {"verified": True}
        )
    return report
