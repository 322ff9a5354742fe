"""What a function computes, as formulas over flat buffers. Rules and tiles are written in these terms."""
