"""Meshes, and what is compiled for devices that are not here."""

import itertools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import overrides
from jobs import Job
from models import EOS, MASK, run_of, tiny
from sharded import cache_shapes

from mdlm import InputError
from mdlm.cli import sample, train
from mdlm.data.rows import Batch
from mdlm.inference.samplers import resolve_sampler
from mdlm.parallel.mesh import arrange, mesh_shape
from mdlm.sampling import Canvas, Stops, decode, rules
from mdlm.training.programs import make_trainer

MODEL = {"width": 96, "heads": 6, "kv_heads": 2, "mlp_width": 192}


@pytest.mark.parametrize(
    ("axes", "devices", "batch", "message"),
    [
        ({"fsdp": 3}, 8, 8, "8 device.*fits is --config.mesh.fsdp=4 --config.mesh.tensor=1$"),
        ({"tensor": 4}, 8, 8, "heads=6 .*fits is --config.mesh.fsdp=2 --config.mesh.tensor=2$"),
        ({"fsdp": 0}, 64, 64, "width=96 .*fits is --config.mesh.fsdp=32 --config.mesh.tensor=1$"),
        ({}, 8, 12, "fsdp=1 --config.mesh.tensor=2, or set --config.train.batch_size=16$"),
        ({}, 8, 5, r"share a batch\); set --config.train.batch_size=8$"),
        ({"tensor": 0}, 8, 8, "1 or more"),
        ({"tensr": 2}, 8, 8, "did you mean 'tensor'"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused_with_the_nearest(axes, devices, batch, message):
    with pytest.raises(InputError, match=message):
        mesh_shape(axes, devices, MODEL, (batch, 1))


def test_every_advice_fits():
    for devices, fsdp, tensor, batch in itertools.product([6, 8, 64], range(6), [1, 2, 3], [7, 24]):
        asked = {"fsdp": fsdp, "tensor": tensor, "batch_size": batch}
        try:
            advice = (
                [asked]
                if mesh_shape({"fsdp": fsdp, "tensor": tensor}, devices, MODEL, (batch, 1))
                else []
            )
        except InputError as error:
            fixes = str(error).partition("; ")[2].split(", or ")
            advice = [asked | {k: int(v) for k, v in re.findall(r"(\w+)=(\d+)", x)} for x in fixes]
        for axes in advice:
            rows = axes.pop("batch_size"), 1
            assert np.prod(mesh_shape(axes, devices, MODEL, rows)) == devices


class Chip:
    platform = device_kind = "gpu"

    def __init__(self, number):
        self.id, self.slice_index = number, number // 4


@pytest.mark.parametrize(
    ("shape", "crossing"), [((4, 2, 2), [0]), ((2, 4, 2), [0, 1]), ((1, 4, 4), [1])]
)
def test_slices_are_joined_by_the_data_axis_first_and_the_tensor_axis_last(shape, crossing):
    mesh = arrange([*map(Chip, range(16))], shape)
    slices = np.vectorize(lambda chip: chip.slice_index)(mesh)
    assert mesh.shape == shape and len({chip.id for chip in mesh.flat}) == 16
    assert [axis for axis in range(3) if np.ptp(slices, axis).any()] == crossing


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--coordinator=127.0.0.1:1"], "go together"),
        (["--coordinator=host", "--num_processes=2", "--process_id=0"], "HOST:PORT"),
        (["--coordinator=127.0.0.1:1", "--num_processes=2", "--process_id=2"], "from 0 to 1"),
        (["--config.mesh.cluster=pbs"], "tpu or slurm"),
        (["--config.mesh.tensor=2"], "--config.mesh.fsdp=1 --config.mesh.tensor=1"),
    ],
)
def test_a_bad_launch(text_run, tmp_path, refused, flags, message):
    assert message in refused(train.main, "--config=sudoku", f"--workdir={tmp_path}", *flags)
    assert message in refused(sample.main, f"--checkpoint={text_run}", *flags)


def test_a_bad_size_or_dry_run(refused, text_run):
    assert "8b, 70b" in refused(train.main, "--config=text", "--dry_run", "--config.size=7b")
    assert "leave out" in refused(
        train.main, "--config=text", "--dry_run", "--config.size=8b", f"--config.init={text_run}"
    )
    assert "is for a --dry_run" in refused(train.main, "--config=text", "--devices=8")
    assert "--workdir" in refused(train.main, "--config=text")


class Printed(NamedTuple):
    devices: int
    parameters: int
    peak: int
    state: int
    gather: int
    flops: float


def dry_run(*flags):
    out = Job("train", "--dry_run", *flags).done()
    print(out)
    fields = r"devices: (\d+).*parameters: (\d+).*: (\d+) at.* (\d+) of.* (\d+) in.*step: (\S+) "
    return Printed(*map(float, re.search(fields, out.replace(",", ""), re.S).groups()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "devices", "tensor", "parameters"),
    [("8b", 64, 1, 8_030_261_248), ("70b", 512, 4, 70_553_706_496)],  # Llama 3's counts.
)
def test_large_models_train_in_32_gb_a_device(size, devices, tensor, parameters):
    fields = {"size": size, "mesh.tensor": tensor, "data.length": 2048}
    fields["train.batch_size"] = rows = devices // tensor
    plan = dry_run(
        "--config=text", f"--devices={devices}", "--vocab_size=128256", *overrides(fields)
    )
    assert (plan.devices, plan.parameters) == (devices, parameters)
    assert plan.state == pytest.approx(16 * parameters / devices, rel=0.01)
    assert plan.state < plan.peak < 32e9
    assert 0 < plan.gather <= 4 * 128_256 * 8192 / tensor and plan.gather < parameters / 2
    assert plan.flops == pytest.approx(6 * parameters * rows * 2048, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["distill", "grpo"])
def test_a_dry_run_counts_the_teacher_and_writes_nothing(sudoku_run, tmp_path, variant):
    flags = [f"--config=sudoku:{variant}", f"--config.init={sudoku_run}", f"--workdir={tmp_path}/r"]
    plan = dry_run(*flags, "--devices=4", "--config.mesh.fsdp=4", "--config.optimizer.name=adamw")
    assert plan.state == pytest.approx(18 * plan.parameters / 4, rel=0.05)  # A bfloat16 teacher.
    assert not [*tmp_path.iterdir()]


@pytest.mark.slow
def test_no_device_holds_a_whole_cache():
    # Of 2 layers, 6 rows, 2 K/V heads and 16 slots, on 3 x 2 devices.
    assert Job(cache_shapes, devices=6).done().split() == ["2,2,1,16,4"]


def lowers(function, *arguments):
    exported = jax.export.export(function, platforms=["tpu", "cuda"])(*arguments)
    return exported.platforms == ("tpu", "cuda") and "callback" not in exported.mlir_module()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "hybrid", "gemma", "reflect"])
def test_the_training_step_lowers_for_tpu_and_cuda(kind):
    trainer = make_trainer(run_of(kind, model__dtype="bfloat16"))
    assert lowers(
        jax.jit(trainer.step), jax.eval_shape(trainer.init), Batch.of(np.zeros((2, 12), int))
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", rules.names())
def test_every_sampler_lowers_for_tpu_and_cuda(name):
    kinds = {"ar": "ar", "speculative": "hybrid", "less": "block"}
    kinds |= {"lookup": "ar", "wedlm": "wedlm"}
    model = tiny(
        kinds.get(name, name if name in ("uniform", "gemma", "reflect", "edit") else "full")
    )
    canvas = Canvas(jnp.full((2, 8), MASK), jnp.ones((2, 8), bool), jnp.ones((2, 8), bool))
    shared = jax.random.split(jax.random.key(0)), Stops.build(6, [EOS]), jnp.zeros(6, bool)
    assert lowers(decode, model, resolve_sampler(name, {}, {}), canvas, *shared)
