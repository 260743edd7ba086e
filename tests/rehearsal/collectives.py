"""torch's calls of NCCL reach the board, which accepts them. A gloo twin of the group then carries the data."""

import functools
import inspect

import torch.distributed as dist

from tests.rehearsal import launches
from tests.rehearsal.hooks import around
from tests.rehearsal.host_views import on_host, tensors_in


def all_reduce(group, tensor, op, **_):
    options = dist.AllreduceOptions()
    options.reduceOp = op
    return _twin(group).allreduce([tensor], options)


def all_gather(group, tensor_list, tensor, **_):
    return _twin(group).allgather([tensor_list], [tensor])


def all_gather_into_tensor(group, output_tensor, input_tensor, **_):
    return all_gather(group, list(output_tensor.view(group.size(), -1)), input_tensor.reshape(-1))


def broadcast(group, tensor, src, **_):
    return _twin(group).broadcast(tensor, dist.get_group_rank(group, src))


def send(group, tensor, dst, tag, **_):
    return _twin(group).send([tensor], dist.get_group_rank(group, dst), tag)


def recv(group, tensor, src, tag, **_):
    return _twin(group).recv([tensor], dist.get_group_rank(group, src), tag)


def carry_over_gloo(_):
    for carry in (all_reduce, all_gather, all_gather_into_tensor, broadcast, send, recv):
        around(dist, carry.__name__)(functools.partial(_collective, carry))


def _collective(carry, real, *args, **kwargs):
    bound = inspect.signature(real).bind(*args, **kwargs)
    bound.apply_defaults()
    given = dict(bound.arguments)
    group = given.pop("group") or dist.group.WORLD
    if "nccl" not in dist.get_backend(group) or not tensors_in(list(given.values()))[0].is_cuda:
        return real(*args, **kwargs)

    def plan(_):
        hosted = on_host(given)
        return lambda: carry(group, **hosted).wait()

    return launches.launched(f"NCCL's {carry.__name__}", lambda: real(*args, **kwargs), plan)


@functools.cache
def _twin(group):
    store = dist.PrefixStore("rehearsal", dist.distributed_c10d._get_process_group_store(group))
    return dist.ProcessGroupGloo(store, group.rank(), group.size())
