"""What several layers need: trainable leaves, chunked maps and the jaxpr interpreter."""
