"""Every training field, with its default. Recipes start from here."""

from ml_collections import ConfigDict
from ml_collections.config_dict import create


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0  # Of the weights, the order of the data and the noise.
    config.init = ""  # A run folder or pretrained model, which gives weights, shape and tokenizer.
    config.teacher = ""  # Distillation: a run folder, if the teacher is not `init`.
    config.size = ""  # A model shape from `sizes.py`, tiny to 70b, in place of the recipe's.
    config.data = create(
        kind="text",  # text, sudoku or arithmetic.
        length=128,  # Tokens in a row. A prompt and its answer must fit in one.
        answer_length=0,  # New tokens in a continuation, by default. 0 is `length`.
        path="",  # Text: a file, a glob, hf:NAME or tfds:NAME. See docs/data.md.
        validation_path="",  # Text: the same for held-out data, in place of `held_out`.
        held_out=0.1,  # Text: the share at the end that is never trained on.
        field="text",  # Text: the field of a record that holds a document.
        encoding="utf-8",  # Text: of the files.
        tokenizer="bytes",  # Text: bytes, chars, hf:NAME, or a tokenizer's file or folder.
        lossy=False,  # Text: let the tokenizer drop text or write [UNK], and not refuse it.
        packing="documents",  # Documents: they see only themselves, or mdlm: as in that paper.
        chat=False,  # Pairs: each is one turn of a chat.
        chat_template="",  # A Jinja file, in place of the tokenizer's template.
        chat_template_kwargs="",  # Its variables, as JSON such as {"enable_thinking": false}.
        skip_long=False,  # Pairs: leave out and count those longer than `length`, and not refuse.
        prompt_length=0,  # The first tokens of each row, which are never masked or scored.
        grids=100_000,  # Sudoku: how many grids to train on.
        blanks=0,  # Sudoku: in a puzzle to validate, distil or practise on. 0 is 45 of 81.
        problems=100_000,  # Arithmetic: how many problems.
        largest_term=3,  # Arithmetic: a step adds or takes up to this, which is 9 at most.
    )
    config.model = create(
        width=128,  # Of the embeddings.
        layers=4,  # Transformer layers.
        heads=4,  # Of attention.
        kv_heads=0,  # 0 is as many as `heads`. Fewer gives grouped-query attention.
        mlp_width=256,  # Of a layer's hidden activations.
        head_width=0,  # 0 is width / heads.
        norm="rms",  # rms or layer.
        norm_eps=1e-6,  # Added to the variance.
        activation="silu",  # silu, gelu or gelu_tanh.
        gated=True,  # The MLP.
        biases=(),  # Any of qkv, output, mlp, norm and head.
        tied=False,  # The output table is the embedding table.
        qk_norm=False,  # Norm each head's queries and keys, as Qwen3 does.
        embedding_norm=False,  # Norm the embeddings in place of the first layer's input.
        head_mlp=False,  # A dense layer and a norm before the output table, as in BERT.
        rope_base=10_000.0,  # RoPE's theta.
        rope_scaling=(),  # Llama 3's factor, low and high frequency factors, and first length.
        learned_positions=0,  # A table of this many positions, in place of RoPE.
        local_reach=0,  # How far a local layer sees to either side. 0 has no local layers.
        local_rope_base=10_000.0,  # That of the local layers.
        global_every=1,  # With local layers: one in this many is not, from the first.
        shift=False,  # Read position i from slot i - 1, as an autoregressive model does.
        lora_rank=0,  # Above 0, only adapters of this rank train.
        lora_alpha=16.0,  # They are scaled by alpha / rank.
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
        history_rotation=True,  # Rotate each past token by its age.
    )
    config.objective = create(
        # masked, uniform or ar; from an `init`: reflective, edit, progressive, trajectory or grpo.
        name="masked",
        next_token=False,  # With blocks: the clean pass is causal, and predicts the next token.
        diffusion_weight=1.0,  # Beside that loss's weight of 1.
        schedule="linear",  # linear or cosine.
        min_t=1e-3,  # Time is drawn from [min_t, max_t]. A narrower range is no bound.
        max_t=1.0,  # The noisiest time.
        weighted=True,  # False weighs every mask alike, which is no bound either.
        prompt_dropout=0.0,  # Masked and ar: the share of rows with a hidden prompt.
        anneal_steps=0,  # Masked: open attention from causal to full over this many steps.
        uniform_loss="bound",  # Uniform: UDLM's bound, or cross_entropy.
        max_wrong=0.3,  # Reflective: the largest share of wrong tokens in a row.
        generation=0.5,  # Reflective and edit: the share of rows that are plain generations.
        max_gap=32,  # Edit: the most tokens in a gap.
        wrong_tokens="uniform",  # Reflective: uniform, or model (the starting model's top 50).
        rounds=(16, 8, 4),  # Progressive: the student's sampler steps in each round.
        round_steps=0,  # Progressive: training steps in a round. 0 shares `train.steps` evenly.
        teacher_steps=2,  # Progressive: the teacher's steps for one of the student's. 0 is all.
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
        only_right=False,  # Distillation: learn only from those that the scorer gives 1.
        sampler="confidence",  # What writes them, unless `teacher_steps` of the student's own do.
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
        beta2=0.95,  # AdamW's.
        warmup_steps=50,  # Over which the rate rises from 0.
        cooldown=0.5,  # The last share of the steps, over which the rate falls linearly to 0.
        clip_norm=1.0,  # 0 turns clipping off.
        ema=0.99,  # Decay of the weights' moving average. 0 keeps none.
    )
    config.train = create(
        steps=1000,  # Raise it to extend a run.
        batch_size=32,  # Rows a step, over all devices and micro-batches.
        accumulation=1,  # Micro-batches a step.
        log_every=50,  # Steps between lines of metrics.
        validate_every=500,  # 0 turns validation and samples off.
        validation_rows=64,  # Held-out rows, or prompts, in a validation.
        samples=2,  # Generations to log at each validation.
        checkpoint_every=500,  # The last step is saved too.
        keep_checkpoints=3,  # The newest. 0 keeps them all.
        keep_every=0,  # Also save at multiples of this, and keep those for good.
        peak_tflops=0.0,  # Of one device, for the logged MFU. 0 looks the chip up.
    )
    config.mesh = create(
        fsdp=1,  # 0 is all the devices that `tensor` leaves. The data axis takes any others.
        tensor=1,  # Devices that share a layer's heads and MLP.
        cluster="",  # tpu or slurm: join the job's other processes, as that cluster lists them.
    )
    config.lock()

    # The checkpoint's own sampler. Other values here are settings for every sampler, and a section
    # holds those of the sampler that it is named for.
    with config.unlocked():
        config.sampler = create(name="confidence")
    config.sampler.unlock()
    return config
