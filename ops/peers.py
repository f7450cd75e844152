"""The standard workload on inferq, llama.cpp and OpenVINO GenAI, in turns, on one machine.

inferq is timed at the client, through Redis. The peers are timed as bare engines, with 16-bit
weights and fp32 arithmetic. docs/performance.md says how to get them.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from harness import INFERQ, json_lines, ready_worker

from inferq_worker.demo.server import private_redis

PROMPT_TOKENS, OUTPUT_TOKENS = 128, 64

# Output tokens a second, by the number of streams.
Speeds = dict[int, float]


def inferq(args: argparse.Namespace) -> Speeds:
    options = ["--model", args.model, "--threads", args.threads, "--device", "cpu"]
    with private_redis() as url, ready_worker(url, *options):
        rows = json_lines(
            *(*INFERQ, "bench", "--redis", url, "--streams", args.streams, "--json"),
            *("--prompt-tokens", PROMPT_TOKENS, "--output-tokens", OUTPUT_TOKENS, "--rounds", 1),
        )
    return {int(row["streams"]): row["tokens_per_s"] for row in rows}


def llama_cpp(args: argparse.Namespace) -> Speeds:
    program, gguf = args.llama_cpp
    rows = json_lines(
        *(program, "-m", gguf, "-c", 8192, "-b", 2048, "-ub", 512, "-fa", "on"),
        *("-npp", PROMPT_TOKENS, "-ntg", OUTPUT_TOKENS, "-npl", args.streams),
        *("-t", args.threads, "--output-format", "jsonl"),
    )
    return {int(row["pl"]): row["pl"] * OUTPUT_TOKENS / row["t"] for row in rows}


def openvino(args: argparse.Namespace) -> Speeds:
    python, folder = args.openvino
    script = Path(__file__).with_name("openvino_peer.py")
    sizes = (args.threads, args.streams, PROMPT_TOKENS, OUTPUT_TOKENS)
    rows = json_lines(python, script, folder, *sizes)
    return {int(row["streams"]): row["tokens_per_s"] for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-cpp", nargs=2, metavar=("LLAMA_BATCHED_BENCH", "GGUF"))
    parser.add_argument("--openvino", nargs=2, metavar=("PYTHON", "EXPORTED_FOLDER"))
    parser.add_argument("--threads", default="2")
    parser.add_argument("--streams", default="1,8,32")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    peers: list[Callable[[argparse.Namespace], Speeds]] = [
        peer for peer in (llama_cpp, openvino) if getattr(args, peer.__name__)
    ]
    if not peers:
        parser.error("name at least one peer")

    runs: dict[str, list[Speeds]] = defaultdict(list)
    for _ in range(args.rounds):
        for engine in (inferq, *peers):
            runs[engine.__name__].append(speeds := engine(args))
            print(engine.__name__, {n: round(s, 1) for n, s in speeds.items()}, file=sys.stderr)

    print(f"Output tokens a second, medians of {args.rounds}")
    print("".join(f"{title:>12}" for title in ("streams", *runs, "ratio")))
    for streams in map(int, args.streams.split(",")):
        ours, *theirs = (statistics.median(run[streams] for run in each) for each in runs.values())
        cells = "".join(f"{speed:>12.1f}" for speed in (ours, *theirs))
        print(f"{streams:>12}{cells}{ours / max(theirs):>12.2f}")


if __name__ == "__main__":
    main()
