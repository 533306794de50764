"""`surefoot replay`."""

import argparse
import sys

from trainer.console import for_terminal
from trainer.parallel.distributed import init_distributed
from trainer.replay.replay import Replay
from trainer.run.failure import ending_all_ranks
from trainer.run.watchdog import watched


def run(options: argparse.Namespace) -> int:
    sys.dont_write_bytecode = True  # The user's own code may lie in the run folder.
    world = init_distributed()

    def say(line: str) -> None:
        if world.rank == 0:
            print(for_terminal(line), flush=True)

    with ending_all_ranks(), watched(options.recipe.debug.hang_seconds):
        difference = Replay(options.recipe, options.step, world, say).run()
        world.all_gather_object(None)  # torchrun ends all ranks when one exits with 1, so the verdict comes first.
    return 1 if difference else 0
