"""What the runners share: checked builds, timing, processes and tables."""
