"""Runs sentence-transformers in a Python that has it. Each line of input is a request, answered by a line of JSON."""

import json
import sys
import time


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # Whatever the libraries print is no answer.
    import sentence_transformers
    import torch

    task, folder = sys.argv[1:]
    if task == "embed":
        compute = sentence_transformers.SentenceTransformer(folder, device="cpu").float().encode
    else:
        compute = sentence_transformers.CrossEncoder(folder, device="cpu").float().predict
    versions = f"sentence-transformers {sentence_transformers.__version__}, torch {torch.__version__}"
    for line in sys.stdin:
        request = json.loads(line)
        began = time.perf_counter()
        results = compute(request["inputs"], batch_size=request["batch_size"])
        answer = {"seconds": time.perf_counter() - began, "results": results.tolist()}
        print(
            json.dumps(answer | {"setup": f"{versions} on {torch.get_num_threads()} threads"}), file=answers, flush=True
        )


if __name__ == "__main__":
    main()
