"""The side stream on which offloaded tensors travel."""

import pytest
import torch

from tests.gpu.launch import counting_waits, is_simulated, on_gpu
from trainer.device import claim_device, pinned_like
from trainer.transfer import CopyStream

pytestmark = pytest.mark.gpu


def there_and_back():
    device = claim_device()
    stream, module = CopyStream(device), torch.get_device_module(device)
    first = torch.arange(2**22, device=device).float()
    host, back = pinned_like(first), [torch.zeros_like(first) for _ in range(2)]
    before = module.memory_allocated()
    with counting_waits() as waits:
        transfers = []
        for number, target in enumerate(back):  # The second use of the buffer must not overtake the first.
            transfers += [stream.copy([host], [first * (number + 2)]), stream.copy([target], [host])]
        early, held = back[0].clone(), module.memory_allocated() - before
        for transfer in transfers:
            transfer.wait()
        results = [each + 0 for each in back]
    stream.synchronize()
    freed = module.memory_allocated() - before - 3 * first.nbytes == 0
    return results, host.clone(), early, held // first.nbytes, freed, sum(waits.values())


def test_copies_keep_their_order_and_their_tensors_and_never_stop_the_host():
    ((results, host, early, held, freed, waits),) = on_gpu(1, there_and_back)
    first = torch.arange(2**22).float()
    assert torch.equal(results[0], 2 * first) and torch.equal(results[1], 3 * first) and torch.equal(host, 3 * first)
    assert (held, freed, waits) == (3, True, 0)
    assert not early.any() or not is_simulated()  # So a missing wait shows in the other tests.
