"""Every training field, with its default. Recipes start from here."""

from ml_collections import ConfigDict
from ml_collections.config_dict import create


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.init = ""  # A run folder to start from. It gives its weights, shape and tokenizer.
    config.teacher = ""  # Distillation: a run folder, if the teacher is not `init`.
    config.data = create(
        kind="text",  # text, sudoku or arithmetic.
        length=128,  # Tokens in a row. A prompt and its answer must fit in one.
        path="",  # Text: a UTF-8 file, or .jsonl or .csv with `prompt` and `response`.
        tokenizer="bytes",  # Text: bytes, chars, hf:NAME, or the path of a tokenizer.json.
        held_out=0.1,  # Text: the share at the end of the file that is never trained on.
        prompt_length=0,  # The first tokens of each row, which are never masked or scored.
        grids=100_000,  # Sudoku: how many grids to train on.
        blanks=0,  # Sudoku: in a puzzle to validate, distil or practise on. 0 is 45 of 81.
        problems=100_000,  # Arithmetic: how many problems.
        largest_term=3,  # Arithmetic: a step adds or takes up to this, which is 9 at most.
    )
    config.model = create(
        width=128,
        layers=4,
        heads=4,
        kv_heads=0,  # 0 is as many as `heads`. Fewer gives grouped-query attention.
        mlp_width=256,
        rope_base=10_000.0,
        position_features=(),  # For each position, the ids of the learned vectors to add there.
        dtype="auto",  # Of the computation: float32, bfloat16, or auto (float32 on a CPU only).
        remat=False,  # Recompute each layer in the backward pass, to save memory.
        unroll=False,  # Unroll the scan over layers: faster on a CPU, slower to compile.
        block_size=0,  # A block sees only itself and earlier ones. 0 is a full-sequence model.
        decoder_layers=0,  # With blocks: the layers of a denoising pass. 0 is all of them.
        separate_decoder=False,  # They are the decoder's own, and not the top of `layers`.
        self_conditioning=False,  # Feed each position its last prediction too. For uniform noise.
        history=False,  # Feed each position its past tokens too. For the reflective objective.
        history_decay=0.8,  # 1 turns the decay off.
        history_rotation=True,
    )
    config.objective = create(
        name="masked",  # masked, uniform, ar; after one: reflective, progressive, trajectory, grpo.
        next_token=False,  # With blocks: the clean pass is causal, and predicts the next token.
        diffusion_weight=1.0,  # Beside that loss's weight of 1.
        schedule="linear",  # linear or cosine.
        min_t=1e-3,  # Time is drawn from [min_t, max_t]. A narrower range is no bound.
        max_t=1.0,
        weighted=True,  # False weighs every mask alike, which is no bound either.
        uniform_loss="bound",  # Uniform: UDLM's bound, or cross_entropy.
        max_wrong=0.3,  # Reflective: the largest share of wrong tokens in a row.
        generation=0.5,  # Reflective: the share of rows that are generations, and not repairs.
        wrong_tokens="uniform",  # Reflective: uniform, or model (the starting model's top 50).
        rounds=(16, 8, 4),  # Progressive: the student's sampler steps in each round.
        round_steps=0,  # Progressive: training steps in a round. 0 shares `train.steps` evenly.
        teacher_steps=2,  # Progressive: the teacher's steps for one of the student's.
        divergence="reverse",  # Progressive: reverse is KL(student || teacher), or forward.
        span=32,  # Trajectory: the block of a student that has none. 0 is the whole row.
        in_blocks=False,  # Trajectory: it is of positions that the teacher finishes, not reveals.
        consistency=0.5,  # Trajectory: the weight of the pull towards its own later prediction.
        certainty=0.0,  # Trajectory: the weight of the entropy of its right predictions.
        clip=0.5,  # GRPO: how far a token's probability ratio may move from 1 on one rollout.
        kl_weight=0.04,  # GRPO: of the divergence from the starting model.
        prompt_mask=0.15,  # GRPO: the share of the prompt that the likelihood estimate hides.
        data_weight=0.0,  # Distillation and GRPO: the weight of the masked loss on the real rows.
    )
    config.rollout = create(
        updates=1,  # Of the weights on each step's rollouts, with new noise for each.
        group=6,  # GRPO: rollouts of each prompt.
        sampler="confidence",  # Trajectory and GRPO: what writes them.
        steps=0,  # That sampler's. 0 is one token a pass.
        temperature=0.9,  # That sampler's. Every other trajectory is greedy.
    )
    config.task = create(
        scorer="",  # Scores validation, and rewards GRPO: a scorer's name, or module:function.
        judge="",  # Or the run folder of a text model, whose likelihood is the score.
    )
    config.optimizer = create(
        name="muon",  # adamw, or muon: Muon for the layers' matrices and AdamW for the rest.
        learning_rate=0.005,  # The peak.
        weight_decay=0.0,  # On the layers' matrices only.
        warmup_steps=50,
        cooldown=0.5,  # The last share of the steps, over which the rate falls linearly to 0.
        clip_norm=1.0,  # 0 turns clipping off.
        ema=0.99,  # Decay of the weights' moving average. 0 keeps none.
    )
    config.train = create(
        steps=1000,
        batch_size=32,  # Rows a step, over all devices and micro-batches.
        accumulation=1,  # Micro-batches a step.
        log_every=50,
        validate_every=500,  # 0 turns validation and samples off.
        validation_rows=64,
        samples=2,  # Generations to log at each validation.
        checkpoint_every=500,
        keep_checkpoints=3,  # 0 keeps them all.
    )
    config.mesh = create(fsdp=1, tensor=1)  # The data axis takes the other devices.
    config.lock()

    # The checkpoint's own sampler. Other values here are settings for every sampler, and a section
    # holds those of the sampler that it is named for.
    with config.unlocked():
        config.sampler = create(name="confidence")
    config.sampler.unlock()
    return config
