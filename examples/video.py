"""Makes one video three times with a pipeline of diffusers: as it comes, with exact attention, and with quantized.

The default model is a download of some 30 GB, and needs a GPU.
"""

import argparse
import os
import time
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline
from diffusers.utils.export_utils import export_to_gif
from kernels import get_kernel

os.environ.setdefault("LOCAL_KERNELS", f"org/attention={Path(__file__).resolve().parent.parent / 'build'}")
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="A cat walks through tall grass at sunset")
parser.add_argument("--model", default="Wan-AI/Wan2.1-T2V-1.3B-Diffusers", help="a name on the Hub, or a folder")
parser.add_argument("--size", type=int, nargs=3, default=(81, 480, 832), metavar=("FRAMES", "HEIGHT", "WIDTH"))
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--output", type=Path, default=Path("results"), help="the folder for the three videos")
arguments = parser.parse_args()

lib = get_kernel("org/attention", version=1)
pipeline: Any = DiffusionPipeline.from_pretrained(arguments.model, torch_dtype=torch.bfloat16)
pipeline.to("cuda" if torch.cuda.is_available() else "cpu")
options = dict(zip(("num_frames", "height", "width"), arguments.size), prompt=arguments.prompt, output_type="pil")
arguments.output.mkdir(parents=True, exist_ok=True)

for name, switch in (("default", lib.restore_attention), ("exact", lib.use_attention), ("sage", lib.use_sageattn)):
    switch(pipeline)
    pipeline(**options, num_inference_steps=1)
    start = time.perf_counter()
    frames = pipeline(**options, num_inference_steps=arguments.steps, generator=torch.manual_seed(0)).frames[0]
    seconds = time.perf_counter() - start
    print(f"{name:8} {seconds:6.1f} s  {export_to_gif(frames, str(arguments.output / f'{name}.gif'), fps=16)}")
