"""What a tile kernel calls. Each call records one operation of a `program`."""
