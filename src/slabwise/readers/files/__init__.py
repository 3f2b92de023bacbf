"""Files of any format: finding them, opening them, and sharing them among tasks."""
