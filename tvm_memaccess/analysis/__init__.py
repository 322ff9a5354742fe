"""What a kernel accesses and how far each value travels. It returns plans and changes nothing."""
