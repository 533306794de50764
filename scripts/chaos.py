"""Kill a run again and again, and check that it ends exactly as an unbroken run does.

    python scripts/chaos.py [--exact] [--bucket] [--kills 50] [--start cold|fork] [--seed 0] [--folder outputs/chaos]

The run has dropout, clipping, shuffling, packing, several epochs, evaluations, exports and background saves. SIGKILL
goes to one rank, to the launcher or to all of them: within a step, while a save is being written, or while a resume
loads. Both runs are on two ranks. With --exact they have train.exact, each restart is on a random one to four ranks,
and the unbroken run is one process. With --bucket the run is in moto's S3 on loopback, and each kill wipes its disk.
"""

import argparse
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from chaos_parts.launch import Launcher, Layout, random_layout
from chaos_parts.outcome import first_difference, logged_step, read_outcome, start_steps
from chaos_parts.places import Folder, MotoBucket
from chaos_parts.workload import write_recipe

STEPS_PER_KILL, SPARE_STEPS = 5, 40
MOST_RANKS = 4
TWO_RANKS = Layout(replicate=1, shard=2)
LONGEST_DELAY = {"step": 0.1, "save": 0.05, "start-up": 0.5}
"""Seconds from the beginning of each moment to the kill."""


@dataclass
class Kill:
    layout: Layout
    step: int
    """The run must have reached it, unless the moment is the start-up."""
    moment: str
    delay: float
    victim: str
    rank: int
    """Which, if the victim is one rank."""


def plan_kills(draw: random.Random, count: int, exact: bool) -> list[Kill]:
    kills = []
    for step in sorted(draw.sample(range(1, count * STEPS_PER_KILL + 1), count)):
        layout = random_layout(draw, MOST_RANKS) if exact else TWO_RANKS
        moment = draw.choices(["step", "save", "start-up"], [4, 5, 1])[0]
        victim = draw.choices(["one rank", "launcher", "all"], [2, 1, 1])[0]
        delay = draw.uniform(0, LONGEST_DELAY[moment])
        kills.append(Kill(layout, step, moment, delay, victim, draw.randrange(layout.ranks)))
    return kills


def kill_once(recipe: Path, run: Folder, kill: Kill, fork: bool) -> None:
    """Start the run, kill it, and wait until all its processes are gone."""
    starts, old_holder = len(start_steps(run.path)), run.holder()
    launcher = Launcher(recipe, run, kill.layout, fork)

    def wait_until(condition: Callable[[], bool], pause: float = 0.05) -> None:
        while not condition():
            if launcher.poll() is not None:
                raise SystemExit(f"The run ended before it was killed. See {launcher.log}.")
            time.sleep(pause)

    wait_until(lambda: run.holder() != old_holder)
    ranks = launcher.process.children()
    if kill.moment != "start-up":
        wait_until(lambda: len(start_steps(run.live())) > starts)
        wait_until(lambda: logged_step(run.live()) >= kill.step)
    if kill.moment == "save":
        wait_until(run.is_saving, pause=0.01)
    time.sleep(kill.delay)
    everyone = [*ranks, launcher.process]
    victims = {"one rank": [ranks[kill.rank]], "launcher": [launcher.process], "all": everyone}
    for process in victims[kill.victim]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + 60
    while survivors := [process for process in everyone if is_alive(process)]:
        if time.monotonic() > deadline:
            for process in survivors:
                process.kill()
            raise SystemExit(f"{len(survivors)} processes outlived the kill ({kill.victim}).")
        time.sleep(0.05)
    launcher.wait()


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def finish(launcher: Launcher) -> None:
    if launcher.wait():
        raise SystemExit(f"The run failed. See {launcher.log}.")


def count_kept_steps(layouts: list[Layout], run: Path, last_step: int) -> Counter[Layout]:
    """Steps that a kill undid do not count. `layouts` has one entry for each start that the run recorded."""
    starts = start_steps(run)
    kept: Counter[Layout] = Counter()
    for layout, first, last in zip(layouts, starts, [*starts[1:], last_step], strict=True):
        kept[layout] += last - first
    return kept


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--exact", action="store_true", help="train.exact, on a random one to four ranks")
    parser.add_argument("--bucket", action="store_true", help="in moto's S3, with a disk that each kill wipes")
    parser.add_argument("--kills", type=int, default=50)
    how = "fork torchrun from a process that has imported torch and transformers (default with --exact), or execute it"
    parser.add_argument("--start", choices=["fork", "cold"], help=how)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path("outputs/chaos"), help="must not exist yet")
    options = parser.parse_args()
    fork = options.start == "fork" if options.start else options.exact
    options.folder.mkdir(parents=True)
    draw, last_step = random.Random(options.seed), options.kills * STEPS_PER_KILL + SPARE_STEPS
    recipe = write_recipe(options.folder, last_step, options.seed, options.exact)
    broken = (MotoBucket if options.bucket else Folder)(options.folder / "broken")
    unbroken = Folder(options.folder / "unbroken")

    tally: Counter[str] = Counter()
    layouts: list[Layout] = []
    for number, kill in enumerate(plan_kills(draw, options.kills, options.exact), 1):
        kill_once(recipe, broken, kill, fork)
        tally.update([kill.victim, *(["saves cut short"] if broken.is_saving() else [])])
        broken.settle()
        if len(start_steps(broken.path)) > len(layouts):
            layouts.append(kill.layout)
        print(f"kill {number}: {kill.victim}, in a {kill.moment}, from step {kill.step}, on {kill.layout}", flush=True)
    layouts.append(random_layout(draw, MOST_RANKS) if options.exact else TWO_RANKS)
    finish(Launcher(recipe, broken, layouts[-1], fork))
    broken.settle()
    finish(Launcher(recipe, unbroken, None if options.exact else TWO_RANKS))  # Always a cold start.

    print(f"{options.kills} kills, with {'forked' if fork else 'cold'} starts: {dict(tally)}")
    for layout, steps in sorted(count_kept_steps(layouts, broken.path, last_step).items()):
        print(f"{steps} of the {last_step} steps were taken on {layout}")
    ours, expected = read_outcome(broken.path, last_step), read_outcome(unbroken.path, last_step)
    differences = {part: first_difference(ours[part], expected[part]) for part in expected}
    for part, difference in differences.items():
        print(f"{part}, {len(expected[part])} items: {f'DIFFERENT ({difference})' if difference else 'identical'}")
    return 1 if any(differences.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
