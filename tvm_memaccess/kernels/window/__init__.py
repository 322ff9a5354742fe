"""The rule for pooling and depthwise convolution, and for any other reduction with many results."""
