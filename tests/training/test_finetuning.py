"""Training from pretrained weights: whole or by LoRA, and into other kinds of model."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from commands import json_lines, overrides, python
from models import tiny
from pretrained import our_logits, ragged_rows

import mdlm
from mdlm.checkpoints.run_folder import Run
from mdlm.checkpoints.weights import read_weights
from mdlm.cli import export, train
from mdlm.core.config import complete
from mdlm.data.rows import Batch
from mdlm.data.tokenizers import Roles, Tokenizer
from mdlm.model import lora
from mdlm.model.params import abstract_model, params_of, with_params
from mdlm.objectives.base import Context
from mdlm.objectives.masked import Masked
from mdlm.sampling import Canvas, Sampler, Stops, decode
from mdlm.sampling.rules.confidence import Confidence
from mdlm.training.checkpoints import Checkpoints
from mdlm.training.inherit import load_parents, starting_point
from mdlm.training.programs import Programs, make_trainer, training_mesh
from mdlm.training.recipe import load_recipe

SHORT = {"data.length": 64, "train.steps": 40, "train.batch_size": 4, "train.log_every": 5}
SHORT |= {"train.validate_every": 0, "optimizer.warmup_steps": 2, "model.dtype": "float32"}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    path = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    turns = [{"role": "user", "content": "the fox"}, {"role": "assistant", "content": "the dog"}]
    path.write_text(f"{json.dumps({'messages': turns})}\n" * 20)
    return path


def flags_for(recipe, init, data, workdir, **fields):
    fields = {name.replace("__", "."): value for name, value in fields.items()}
    fields = SHORT | {"init": init, "data.path": data} | fields
    return [f"--config={recipe}", f"--workdir={workdir}", *overrides(fields)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "recipe", "fields"),
    [
        ("modernbert", "text", {}),
        ("qwen3", "text", {"model__shift": True, "objective__anneal_steps": 10}),
        ("llama", "text:hybrid", {}),
        ("gpt2", "text:block", {}),
    ],
)
def test_a_pretrained_model_learns_a_chat(pretrained, chats, tmp_path, kind, recipe, fields):
    fields |= {"optimizer__learning_rate": 0.02, "train__steps": 150, "train__batch_size": 8}
    train.main(flags_for(recipe, pretrained(kind), chats, tmp_path, **fields))
    (answer,) = mdlm.load(tmp_path).generate(
        "the fox", "confidence", chat=True, max_tokens=16, temperature=0
    )
    assert (answer.text, answer.finish) == ("the dog", "stop")


@pytest.fixture(scope="module")
def adapted(pretrained, chats, tmp_path_factory):
    path = tmp_path_factory.mktemp("lora")
    flags = flags_for("text:ar", pretrained("qwen2"), chats, path, model__lora_rank=2)
    train.main([*flags, "--config.train.checkpoint_every=20"])
    return path


@pytest.mark.slow
def test_only_adapters_train_and_the_base_stays_in_bfloat16(adapted, pretrained):
    run, lines = Run.read(adapted), json_lines(adapted / "metrics.jsonl")
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.1 and run.config.optimizer.name == "adamw"
    with Checkpoints(run, 0) as checkpoints:
        state = checkpoints.restore(40, jax.jit(make_trainer(run).init).eval_shape())
    assert len(state.params) == 14 and all(".lora_" in name for name in (*state.params, *state.ema))
    sizes = [
        sum(x.size for x in jax.tree.leaves(t) if x.ndim) for t in (state.optimizer, state.params)
    ]
    assert sizes[0] == 2 * sizes[1]
    for name, value in params_of(mdlm.load(pretrained("qwen2")).denoiser).items():
        assert state.base[name].dtype == jnp.bfloat16
        np.testing.assert_allclose(
            state.base[name].astype(np.float32), value, rtol=2**-8, atol=1e-3
        )


@pytest.mark.slow
def test_merged_weights_give_the_same_samples_and_scores(adapted, tmp_path):
    export.main([f"--checkpoint={adapted}", f"--output={tmp_path}"])
    models, rows = (mdlm.load(adapted), mdlm.load(tmp_path)), ragged_rows([20, 9])
    assert not any("lora" in name for name in params_of(models[1].denoiser))
    np.testing.assert_allclose(*(our_logits(m.denoiser, rows) for m in models), atol=1e-4)
    texts = [m.generate("the fox", chat=True, max_tokens=8, temperature=1.0) for m in models]
    assert texts[0] == texts[1]


@pytest.mark.slow
def test_pretrained_weights_go_onto_a_mesh_and_train_as_on_one_device(
    adapted, pretrained, chats, tmp_path
):
    fields = {"model__lora_rank": 2, "mesh__fsdp": 2, "mesh__tensor": 2}
    python(
        "train.py", *flags_for("text:ar", pretrained("qwen2"), chats, tmp_path, **fields), devices=4
    )
    ours, expected = (read_weights(Run.read(path), None, "raw")[1] for path in (tmp_path, adapted))
    for name, value in ours.items():
        np.testing.assert_allclose(value, expected[name], atol=1e-3)


def first_state(recipe, **fields):
    """The weights as they were loaded, the programs, and the state that they start from."""
    fields["data__length"] = 8
    config = load_recipe(recipe, {k.replace("__", "."): str(v) for k, v in fields.items()}, None)
    mesh = training_mesh(config)
    parent, frozen = load_parents(config, mesh)
    run = Run(Path(), config, frozen.tokenizer, "", frozen.config)
    programs = Programs(make_trainer(run, mesh=mesh), mesh)
    state = programs.init(*starting_point(run, parent, frozen))
    return params_of(parent.denoiser), programs, state


def buffers(params):
    return {name: x.unsafe_buffer_pointer() for name, x in params.items()}


@pytest.mark.slow
def test_lora_and_its_teacher_use_the_loaded_arrays_from_start_to_promotion(pretrained):
    fields = {"init": pretrained("modernbert"), "model__lora_rank": 2}
    loaded, programs, state = first_state("text:distill", **fields)
    teacher = params_of(programs.trainer.frozen_model(state))
    assert buffers(state.base) == buffers(teacher) == buffers(loaded) and not state.frozen

    state, _ = programs.step(state, Batch.of(np.full((8, 8), 7)))
    programs = Programs(programs.trainer.promoted(), state.step.sharding.mesh)
    state = programs.promote(state)
    assert buffers(state.base) == buffers(loaded)
    jax.tree.map(np.testing.assert_array_equal, state.frozen, state.ema)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_teacher_is_stored_in_the_dtype_of_the_computation(pretrained, dtype):
    _, _, state = first_state("text:distill", init=pretrained("modernbert"), model__dtype=dtype)
    assert {x.dtype.name for x in state.frozen.values()} == {dtype}
    assert {x.dtype.name for x in state.params.values()} == {"float32"}


@pytest.mark.slow
def test_a_lora_student_with_fewer_layers_shares_only_the_other_weights(pretrained):
    fields = {"init": pretrained("modernbert"), "model__lora_rank": 2, "model__layers": 1}
    loaded, programs, state = first_state("text:distill", **fields)
    assert state.frozen.keys() == {name for name in loaded if name.startswith("layers.")}
    teacher = params_of(programs.trainer.frozen_model(state))
    jax.tree.map(np.testing.assert_array_equal, teacher, loaded)


def lora_distillation(init, chats, workdir):
    fields = {"model__lora_rank": 2, "objective__rounds": "(4,2)", "train__steps": 4}
    fields |= {"train__checkpoint_every": 1, "train__keep_checkpoints": 0}
    train.main(flags_for("text:distill", init, chats, workdir, **fields))
    return workdir


@pytest.fixture(scope="module")
def lora_distilled(pretrained, chats, tmp_path_factory):
    return lora_distillation(pretrained("modernbert"), chats, tmp_path_factory.mktemp("distilled"))


def stored(path, step, item):
    with ocp.StandardCheckpointer() as reader:
        return reader.restore(path / f"checkpoints/{step}/{item}")


@pytest.mark.slow
def test_a_lora_checkpoint_has_the_base_once(lora_distilled):
    assert not (lora_distilled / "checkpoints/2/frozen").exists()
    teacher, student = stored(lora_distilled, 3, "frozen"), stored(lora_distilled, 2, "ema")
    jax.tree.map(np.testing.assert_array_equal, teacher, student)


@pytest.mark.slow
@pytest.mark.parametrize("whole_teacher", [False, True])
@pytest.mark.parametrize("step", [1, 2, 3])
def test_lora_distillation_resumes_also_if_the_checkpoint_has_a_copy_of_the_base(
    lora_distilled, pretrained, chats, tmp_path, step, whole_teacher
):
    path = shutil.copytree(lora_distilled, tmp_path / "run")
    for later in range(step + 1, 5):
        shutil.rmtree(path / f"checkpoints/{later}")
    if whole_teacher:  # As the first release wrote it.
        (path / f"checkpoints/{step}/checksums.json").unlink()
        teacher = stored(path, step, "base") | (stored(path, step, "frozen") if step > 2 else {})
        with ocp.StandardCheckpointer() as writer:
            writer.save(path / f"checkpoints/{step}/frozen", teacher, force=True)
    lora_distillation(pretrained("modernbert"), chats, path)
    found, expected = (stored(each, 4, "raw") for each in (path, lora_distilled))
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.slow
def test_the_adapters_of_a_parent_are_merged_into_the_shared_base(lora_distilled):
    _, programs, state = first_state("text:trajectory", init=lora_distilled, model__lora_rank=4)
    parent, teacher = mdlm.load(lora_distilled).denoiser, programs.trainer.frozen_model(state)
    expected = lora.merged(parent.config, params_of(parent))
    assert not state.frozen and params_of(teacher).keys() == expected.keys()
    for name, value in params_of(teacher).items():
        np.testing.assert_array_equal(value, expected[name].astype(jnp.bfloat16))


@pytest.mark.parametrize(
    ("recipe", "fields", "message"),
    [
        ("text:block", {"model__shift": True}, ":hybrid"),
        ("text:block", {"objective__anneal_steps": 5}, "full-sequence"),
        ("text:gemma", {"model__lora_rank": 2}, "LoRA would never train it"),
        ("text", {"data__length": 256}, "128 or less"),
        ("text", {"model__width": 64}, "leave it out"),
        ("text:distill", {}, "not trained on masks"),
        ("text", {"data__length": 8}, "line 1: the prompt, the response and EOS take"),
    ],
)
def test_bad_fine_tuning(pretrained, chats, tmp_path, refused, recipe, fields, message):
    assert message in refused(
        train.main, *flags_for(recipe, pretrained("gpt2"), chats, tmp_path, **fields)
    )


def test_annealing_opens_the_look_ahead_from_the_causal_model():
    batch, objective = Batch.of(np.arange(8)[None] % 4), Masked(anneal_steps=4)
    steps = (objective.corrupt(jax.random.key(0), batch, Context(step=s)) for s in range(1, 6))
    assert [noised.lookahead.item() for noised in steps] == [2, 4, 6, 8, 8]
    causal, query = tiny("ar"), batch.query(batch.tokens)
    params = {name: x for name, x in params_of(causal).items() if name != "first"}
    shifted = with_params(tiny("full", model__shift=True).config, params)
    closed = jax.jit(lambda: shifted(query._replace(lookahead=jnp.zeros((1, 1), int)), 8))()
    expected = jax.jit(lambda: causal.encode(query, None)[0])()[:, [0, *range(7)]]
    np.testing.assert_allclose(closed, expected, atol=1e-5)


class Vocabulary(Tokenizer):
    encode_array = _decode = _stored = None


def llada_8b(**fields):
    shape = {"width": 4096, "layers": 32, "heads": 32, "mlp_width": 12288, "dtype": "bfloat16"}
    config = complete({f"model.{name}": value for name, value in shape.items()} | fields)
    return Run(Path(), config, Vocabulary(Roles(size=126_464, eos_id=126_081, mask_id=126_336)), "")


def gigabytes(lowered):
    # A CPU computes in float32. Left to hoist that conversion, it would copy all layers at once.
    options = {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"}
    memory = lowered.compile(options).memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    print(f"{held / 1e9:.1f} GB held, and {memory.temp_size_in_bytes / 1e9:.1f} GB of scratch")
    return (held + memory.temp_size_in_bytes) / 1e9


@pytest.mark.slow
def test_an_8b_model_samples_1024_tokens_in_24_gb():
    model = abstract_model(llada_8b().model_config)
    model = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16), model)
    canvas = Canvas(jnp.zeros((1, 2048), int), jnp.ones((1, 2048), bool), jnp.ones((1, 1024), bool))
    shared = Stops.build(126_464, [126_081]), jnp.zeros(126_464, bool)
    keys = jax.random.split(jax.random.key(0), 1)
    assert 16 < gigabytes(decode.lower(model, Sampler.of(Confidence()), canvas, keys, *shared)) < 24


@pytest.mark.slow
def test_an_8b_model_trains_by_lora_on_2048_tokens_in_40_gb():
    fields = {"model.lora_rank": 16, "model.remat": True, "optimizer.name": "adamw"}
    trainer = make_trainer(llada_8b(**fields, **{"data.length": 2048}))
    step, batch = jax.jit(trainer.step, donate_argnums=0), Batch.of(np.zeros((1, 2048), int))
    assert 16 < gigabytes(step.lower(jax.eval_shape(trainer.init), batch)) < 40
