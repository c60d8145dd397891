"""The time to a fixed held-out reward: `rollout train` beside plain TRL.

python benchmarks/time_to_reward.py [--seeds 0 1 2] [--sides rollout trl]

SmolLM2 learns to name an order's number at once, under a system prompt of 400 tokens. Both
sides run GRPO in float32, with the same rows, batch and learning rate. Each run is a process of its
own, timed from its start. The held-out prompts are scored after every step. That counts towards
our time and not towards TRL's, whose weights a `rollout.Engine` scores off the clock.
"""

import argparse
import itertools
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS, SAMPLES, MAX_NEW_TOKENS, LEARNING_RATE = 2, 8, 4, 1e-5
HELD_OUT, TARGET, MOST_STEPS = 32, 0.9, 10
PROBLEMS = ("is late", "came damaged", "was sent twice", "is missing a part", "never arrived")
SYSTEM_PROMPT = (
    "You sort the messages of a shop's customers. A program reads your reply, so begin it with the "
    "number of the order, and put no word before that. "
) + " ".join(
    f'To the message "My order {number} {problem}", the reply is {number}.'
    for number, problem in zip(range(9, 100, 5), itertools.cycle(PROBLEMS))
)


def rows():
    found = [
        {
            "prompt": [
                {"role": "system", "content": SYSTEM_PROMPT},
                {"role": "user", "content": f"Order {number} {problem}. Which number is that?"},
            ],
            "answer": number,
        }
        for number, problem in itertools.product(range(10, 100), PROBLEMS)
    ]
    random.Random(0).shuffle(found)
    return found


def train_rows():
    return rows()[HELD_OUT:]


def held_out_rows():
    return rows()[:HELD_OUT]


def score(text, answer):
    return float(str(answer) in re.findall(r"\d+", text))


def reward(sample, row):
    return score(sample.text, row["answer"])


def run_rollout(seed, folder):
    flags = {"model-path": MODEL, "output": folder, "seed": seed, "steps": MOST_STEPS}
    flags |= {"input": f"{__file__}:train_rows", "eval-input": f"{__file__}:held_out_rows"}
    flags |= {"reward": f"{__file__}:reward", "eval-every": 1, "groups": GROUPS, "n": SAMPLES}
    flags |= {"max-new-tokens": MAX_NEW_TOKENS, "learning-rate": LEARNING_RATE, "warmup-steps": 0}
    command = [sys.executable, "-m", "rollout", "train", *(f"--{k}={x}" for k, x in flags.items())]
    began, curve = time.monotonic(), []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            if found := re.match(r"eval after \d+ steps  reward (\S+)", line):
                curve.append((time.monotonic() - began, float(found[1])))
                if curve[-1][1] >= TARGET:
                    break
        process.terminate()
        process.communicate()
    return curve


def run_trl(seed, folder):
    command = [sys.executable, __file__, "--trl-worker", str(time.time()), str(seed), folder]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return json.loads(Path(folder, "curve.json").read_text())


def trl_worker(began, seed, folder):
    import torch
    import trl
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback

    curve, off_the_clock = [], [0.0]

    class Evaluation(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            now = time.time()
            curve.append((now - float(began) - off_the_clock[0], held_out_reward(model, folder)))
            control.should_training_stop |= curve[-1][1] >= TARGET
            off_the_clock[0] += time.time() - now

        on_train_begin = on_step_end

    def trl_reward(completions, answer, **_):
        return [score(x[0]["content"], own) for x, own in zip(completions, answer, strict=True)]

    config = trl.GRPOConfig(
        output_dir=folder,
        seed=int(seed),
        max_steps=MOST_STEPS,
        per_device_train_batch_size=GROUPS * SAMPLES,
        num_generations=SAMPLES,
        max_completion_length=MAX_NEW_TOKENS,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        loss_type="grpo",
        bf16=False,
        gradient_checkpointing=False,  # its default would cost it another forward pass
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    data = Dataset.from_list(train_rows())
    trl.GRPOTrainer(model, trl_reward, config, train_dataset=data, callbacks=[Evaluation()]).train()
    Path(folder, "curve.json").write_text(json.dumps(curve))


ENGINES = []


def held_out_reward(model, folder):
    import rollout

    if not ENGINES:
        ENGINES.append(rollout.Engine(model_path=MODEL, dtype="float32", max_total_tokens=8192))
    (engine,), held_out = ENGINES, held_out_rows()
    engine.update_weights(model.state_dict())
    samples = engine.generate([row["prompt"] for row in held_out], max_new_tokens=MAX_NEW_TOKENS)
    return statistics.fmean(map(reward, samples, held_out))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sides = {"rollout": run_rollout, "trl": run_trl}
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--sides", nargs="+", choices=sides, default=list(sides))
    parser.add_argument("--trl-worker", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.trl_worker:
        return trl_worker(*args.trl_worker)
    for seed, side in itertools.product(args.seeds, args.sides):
        with tempfile.TemporaryDirectory() as folder:
            times, rewards = zip(*sides[side](seed, folder), strict=True)
        steps, outcome = len(times) - 1, "reached" if rewards[-1] >= TARGET else "MISSED"
        print(
            f"{side}, seed {seed}: {outcome} {TARGET} after {times[-1]:.0f} s and {steps} steps, "
            f"{(times[-1] - times[0]) / max(steps, 1):.1f} s a step; "
            + " ".join(f"{each:.2f}" for each in rewards),
            flush=True,
        )


if __name__ == "__main__":
    main()
