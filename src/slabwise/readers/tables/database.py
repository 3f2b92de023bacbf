"""DuckDB, held to the budget and kept off the network."""

import duckdb

from slabwise.engine.workspace import Workspace

_LEAST_MEMORY = 64 * 2**20  # a ceiling for DuckDB's buffers, which it fills only as needed


def connect(workspace: Workspace) -> duckdb.DuckDBPyConnection:
    """A connection for the caller to close. A query runs on the thread that asks.

    Query it through cursors, which draw no progress bar. In Jupyter with no ipywidgets, turning
    off the connection's own bar is an error.
    """
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "memory_limit": f"{max(_LEAST_MEMORY, workspace.memory // 2)}B",
            "temp_directory": "",
            "threads": 1,
        }
    )
    connection.execute("SET enable_external_file_cache = false")
    return connection
