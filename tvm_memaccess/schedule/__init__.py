"""Schedule primitives: functions over a stock Schedule, recorded in its trace."""
