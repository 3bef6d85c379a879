"""What is built on the operators: overriding torch, and reducing across ranks."""
