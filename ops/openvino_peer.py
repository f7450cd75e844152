"""Times OpenVINO GenAI for peers.py. It runs in OpenVINO's own environment."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import openvino
import openvino_genai


def main(folder: str, threads: str, streams: str, prompt_tokens: str, output_tokens: str) -> None:
    vocab_size = json.loads(Path(folder, "config.json").read_text())["vocab_size"]
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size = 1
    settings = {"INFERENCE_NUM_THREADS": int(threads), "INFERENCE_PRECISION_HINT": "f32"}
    pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", settings)
    config = openvino_genai.GenerationConfig(max_new_tokens=int(output_tokens), ignore_eos=True)
    random = np.random.default_rng()

    def tokens_per_s(count: int) -> float:
        prompts = random.integers(vocab_size, size=(count, 1, int(prompt_tokens)))
        started = time.perf_counter()
        results = pipeline.generate([openvino.Tensor(p) for p in prompts], [config] * count)
        seconds = time.perf_counter() - started
        return sum(len(result.m_generation_ids[0]) for result in results) / seconds

    # The first call compiles kernels.
    tokens_per_s(2)
    for count in map(int, streams.split(",")):
        print(json.dumps({"streams": count, "tokens_per_s": tokens_per_s(count)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
