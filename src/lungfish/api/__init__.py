"""HTTP. Each dialect translates its body to one `Request`, and writes its answer from one `Transcript`."""
