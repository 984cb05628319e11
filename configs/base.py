"""Every training config field and its default. All recipes start from this config."""

from ml_collections import ConfigDict
from ml_collections.config_dict import create


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0  # Seeds the initial weights, the data order and the noise.
    # A run folder or pretrained model to take the weights, architecture and tokenizer from.
    config.init = ""
    config.teacher = ""  # Distillation: the teacher's run folder. Empty uses `init`.
    # A preset from `sizes.py` (tiny to 70b) that replaces the recipe's model size.
    config.size = ""
    config.data = create(
        kind="text",  # The task: text, sudoku, arithmetic, or your own as FILE.py:Name.
        # Tokens per row (training sequence). A prompt and its answer must fit in one row.
        length=128,
        answer_length=0,  # How many tokens to generate by default. 0 uses `length`.
        path="",  # Text: the data, as a file, a glob, hf:NAME or tfds:NAME. See docs/data.md.
        source="",  # Text: in place of `path`, code that yields the records, as FILE.py:Name.
        # Text: separate validation data, given like `path`. It replaces `held_out`.
        validation_path="",
        held_out=0.1,  # Text: the fraction at the end of the data that is never trained on.
        field="text",  # Text: the record field that contains the document.
        # Text: your data's names for the standard fields, as in prompt=query,response=reply.
        columns="",
        encoding="utf-8",  # Text: the character encoding of the files.
        tokenizer="bytes",  # Text: bytes, chars, hf:NAME, or a tokenizer's file or folder.
        # Text: allow the tokenizer to drop text or emit [UNK], which is otherwise an error.
        lossy=False,
        # Text: with documents, each attends only to itself; mdlm packs rows as in the MDLM paper.
        packing="documents",
        chat=False,  # Prompt-response pairs: format each pair as one turn of a chat.
        chat_template="",  # A Jinja file that replaces the tokenizer's chat template.
        # The chat template's variables, as JSON such as {"enable_thinking": false}.
        chat_template_kwargs="",
        # Skip and count prompt-response pairs longer than `length`, which are otherwise an error.
        skip_long=False,
        # Text: have `init` answer each prompt with up to this many tokens, and train on that.
        own_answers=0,
        prompt_length=0,  # How many tokens at the start of each row are never masked or scored.
        grids=100_000,  # Sudoku: the number of grids to train on.
        # Sudoku: blanks per puzzle in validation, distillation and GRPO. 0 is 45 of 81, or 8 of 16.
        blanks=0,
        problems=100_000,  # Arithmetic: the number of problems to train on.
        largest_term=3,  # Arithmetic: the largest number added or subtracted in a step (1 to 9).
    )
    config.model = create(
        width=128,  # The size of the embeddings and hidden states.
        layers=4,  # The number of transformer layers.
        heads=4,  # The number of attention heads.
        kv_heads=0,  # Key/value heads. 0 uses `heads`; fewer gives grouped-query attention.
        mlp_width=256,  # The hidden size of each layer's MLP.
        head_width=0,  # The size of each attention head. 0 uses width / heads.
        norm="rms",  # The normalization: rms (RMSNorm) or layer (LayerNorm).
        norm_eps=1e-6,  # The epsilon that normalization adds to the variance.
        activation="silu",  # The MLP's activation: silu, gelu or gelu_tanh.
        gated=True,  # Use a gated MLP, such as SwiGLU.
        biases=(),  # The parts that have a bias: any of qkv, output, mlp, norm and head.
        tied=False,  # Tie the output projection to the embedding table.
        qk_norm=False,  # Normalize each head's queries and keys, as Qwen3 does.
        embedding_norm=False,  # Normalize the embeddings, and skip the first layer's input norm.
        head_mlp=False,  # Add a dense layer and a norm before the output projection, as in BERT.
        rope_base=10_000.0,  # The base (theta) of the rotary position embeddings (RoPE).
        # Llama 3's RoPE scaling: (factor, low_freq_factor, high_freq_factor, original length).
        rope_scaling=(),
        # Learn this many position embeddings instead of using RoPE. 0 uses RoPE.
        learned_positions=0,
        # How many tokens a local (sliding-window) layer sees on each side. 0 makes all global.
        local_reach=0,
        local_rope_base=10_000.0,  # The RoPE base of the local layers.
        global_every=1,  # With local layers: every n-th layer, starting with the first, is global.
        shift=False,  # Predict token i from the output at i - 1, as an autoregressive model does.
        lora_rank=0,  # The LoRA rank. If it is above 0, only the adapters are trained.
        lora_alpha=16.0,  # LoRA adapters are scaled by alpha / rank.
        # For each position, the ids of learned vectors to add, such as a sudoku cell's row and box.
        position_features=(),
        # The dtype of matrix products: float32, bfloat16, or auto (whichever is faster here).
        dtype="auto",
        dropout=0.0,  # In training, the dropout rate of each attention and MLP output.
        remat=False,  # Recompute each layer in the backward pass, to save memory.
        unroll=False,  # Unroll the scan over layers: faster on a CPU, slower to compile.
        # Tokens per block. A block attends to itself and earlier ones. 0 is a full-sequence model.
        block_size=0,
        window=0,  # Block models: how many tokens back attention reaches. 0 uses `data.length`.
        # WeDLM: a block is causal too, in an order that puts its masks last.
        reordering=False,
        # Block models: how many layers each denoising pass runs. 0 runs all of them.
        decoder_layers=0,
        # Give the decoder its own `decoder_layers`, instead of reusing the top of `layers`.
        separate_decoder=False,
        # Uniform noise: also feed each position the model's previous prediction for it.
        self_conditioning=False,
        # Reflective objective: also feed each position the tokens that it held earlier.
        history=False,
        history_decay=0.8,  # The decay of those earlier tokens per step. 1 turns decay off.
        history_rotation=True,  # Rotate each earlier token's embedding according to its age.
    )
    config.drafter = create(
        layers=0,  # The drafter's layers. If it is above 0, only the drafter is trained.
        slots=7,  # The slots of its block: the last final token, and masks.
        shift=True,  # Slot i predicts position i + 1, as in DSpark. DFlash's predicts position i.
        # The target's layers, from 0, whose outputs it reads. () is the middle one and the last.
        features=(),
        heads=0,  # Its attention heads. 0 uses the target's.
        kv_heads=0,  # Its key/value heads. 0 uses the target's.
        head_width=0,  # The size of each head. 0 uses the target's.
        mlp_width=0,  # The hidden size of its MLP. 0 uses the target's.
        rope_base=0.0,  # Its RoPE base. 0 uses the target's.
        # The rank of the Markov head, which makes a draft depend on the one before. 0 is none.
        markov_rank=64,
        vocab_size=4096,  # Predict only this many of the most frequent tokens. 0 predicts all.
        vocabulary=(),  # The ids of those tokens. Training fills this in from its data.
        lookup=True,  # Learn how much to favour the token that n-gram lookup finds in the row.
        # Add the last final token, and the target's states before it, to every slot's input.
        feature_input=True,
    )
    config.objective = create(
        # masked, uniform, ar, wedlm, drafter, reflective, edit, progressive, trajectory, grpo, or
        # FILE.py:Name.
        name="masked",
        # Block models: encode the clean text causally, and add a next-token loss on it.
        next_token=False,
        diffusion_weight=1.0,  # The weight of the diffusion loss. The next-token loss has weight 1.
        schedule="linear",  # The noise schedule: linear, cosine, or your own as FILE.py:Name.
        # The lowest noise level t. With a narrowed range of t, the loss is not a likelihood bound.
        min_t=1e-3,
        # The highest noise level. Training draws t from [min_t, max_t], and t = 1 is pure noise.
        max_t=1.0,
        # Weight masked tokens by noise level. With false, the loss is not a likelihood bound.
        weighted=True,
        # Masked and ar: the fraction of rows whose prompt is masked, for classifier-free guidance.
        prompt_dropout=0.0,
        # Masked: widen attention from causal to bidirectional over this many steps.
        anneal_steps=0,
        # Uniform: the loss, either bound (UDLM's likelihood bound) or cross_entropy.
        uniform_loss="bound",
        leads=128,  # Drafter: how many consecutive tokens of each row start a draft.
        draft_decay=4.0,  # Drafter: draft k, from 0, has the weight exp(-k / draft_decay).
        # Drafter: the weight of the L1 distance from the target. Cross-entropy has the rest.
        l1_weight=0.9,
        max_wrong=0.3,  # Reflective: the largest fraction of a row's tokens that are made wrong.
        # Reflective and edit: the fraction of rows that train plain generation, not correction.
        generation=0.5,
        max_gap=32,  # Edit: the maximum number of tokens in a gap to be filled.
        # Reflective: the source of wrong tokens: uniform, or model (the starting model's top 50).
        wrong_tokens="uniform",
        rounds=(16, 8, 4),  # Progressive: the student's number of sampling steps in each round.
        round_steps=0,  # Progressive: training steps per round. 0 divides `train.steps` evenly.
        # Progressive: teacher steps per student step. 0 lets the teacher decode to the end.
        teacher_steps=2,
        # Progressive: reverse is KL(student || teacher), and forward is KL(teacher || student).
        divergence="reverse",
        # Trajectory: the block size to use if the student has no blocks. 0 uses the whole row.
        span=32,
        # Trajectory: the teacher decodes `span` positions at a time. False groups by reveal order.
        in_blocks=False,
        # Trajectory: the weight of the KL from the student's own prediction at a later state.
        consistency=0.5,
        # Trajectory: the weight of the entropy penalty on the student's correct predictions.
        certainty=0.0,
        clip=0.5,  # GRPO: each token's probability ratio is clipped to [1 - clip, 1 + clip].
        kl_weight=0.04,  # GRPO: the weight of the KL penalty against the starting model.
        # GRPO: the fraction of prompt tokens that are masked when estimating the likelihood.
        prompt_mask=0.15,
        # Distillation and GRPO: the weight of an added masked diffusion loss on the training data.
        data_weight=0.0,
    )
    config.rollout = create(
        # Optimizer updates on each step's rollouts (generated samples), each with fresh noise.
        updates=1,
        group=6,  # GRPO: the number of rollouts per prompt.
        only_right=False,  # Distillation: learn only from rollouts that the scorer scores as 1.
        # The sampler for rollouts. Progressive uses `sampler.name` unless `teacher_steps` is 0.
        sampler="confidence",
        steps=0,  # The rollout sampler's number of steps. 0 decodes one token per pass.
        # Of rollouts and `data.own_answers`. Trajectory distillation is greedy every second step.
        temperature=0.9,
    )
    config.task = create(
        scorer="",  # The validation metric and GRPO's reward: a scorer's name, or module:function.
        # Instead of `scorer`, the run folder of a text model whose likelihood is the score.
        judge="",
    )
    config.optimizer = create(
        name="muon",  # adamw, or muon (Muon for the layers' matrices and AdamW for the rest).
        learning_rate=0.005,  # The peak learning rate.
        weight_decay=0.0,  # Weight decay, which applies only to the layers' matrices.
        beta2=0.95,  # The decay of AdamW's second-moment estimate.
        warmup_steps=50,  # The steps over which the learning rate rises from 0 to its peak.
        # The final fraction of steps, over which the learning rate falls linearly to 0.
        cooldown=0.5,
        clip_norm=1.0,  # The maximum gradient norm. 0 turns clipping off.
        ema=0.99,  # The decay of the weights' exponential moving average. 0 turns it off.
    )
    config.train = create(
        steps=1000,  # The number of training steps. Raise it to extend a run.
        batch_size=32,  # Rows per step, summed over all devices and micro-batches.
        accumulation=1,  # Micro-batches per step, for gradient accumulation.
        log_every=50,  # Steps between lines of logged metrics.
        validate_every=500,  # Steps between validations. 0 turns validation and samples off.
        validation_rows=64,  # The number of held-out rows or prompts in each validation.
        samples=2,  # The number of generated samples to log at each validation.
        checkpoint_every=500,  # Steps between checkpoints. The last step is always saved.
        keep_checkpoints=3,  # How many of the newest checkpoints to keep. 0 keeps them all.
        keep_every=0,  # Also save at multiples of this step, and never delete those. 0 is off.
        # The validation metric whose best checkpoint is kept: auto, none, or a metric's name.
        best_metric="auto",
        callbacks="",  # With commas between them: wandb, or your own as FILE.py:Name.
        # One device's peak TFLOP/s, for the logged MFU (model FLOPs utilization). 0 looks it up.
        peak_tflops=0.0,
    )
    config.mesh = create(
        # Devices to shard weights over; 0 uses all devices / `tensor`. Any others split the batch.
        fsdp=1,
        tensor=1,  # Devices that split each layer's heads and MLP (tensor parallelism).
        # For multi-host jobs: tpu or slurm, the cluster that lists the job's other processes.
        cluster="",
    )
    config.lock()

    # The checkpoint's default sampler. Other values in this section apply to every sampler, and a
    # subsection named after a sampler holds settings for that sampler only.
    with config.unlocked():
        config.sampler = create(name="confidence")
    config.sampler.unlock()
    return config
