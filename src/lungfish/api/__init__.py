"""HTTP. Each dialect translates its body to one `GenerationRequest`, and writes its answer from one `Transcript`."""
