"""Each module works around one fault in TVM."""
