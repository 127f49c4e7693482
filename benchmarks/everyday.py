"""Every public loss at shapes from real models, with default options, called as in optax."""

from benchmarks.calls import beside_peer
from benchmarks.case import Case

TITLE = "Everyday shapes"
# The shape, its dtype, and the losses that get it.
_USES = [
    # A diffusion model's latents, and an autoencoder's images.
    ((256, 64, 64, 4), "bfloat16", "squared_error mean_squared_error log_cosh"),
    (
        (64, 256, 256, 3),
        "float32",
        """squared_error l2_loss huber_loss log_cosh absolute_error mean_absolute_error
        mean_squared_error root_mean_squared_error binary_cross_entropy""",
    ),
    # Forecasts of 4,096 series, 720 steps ahead, and counts of genes in single cells.
    (
        (4096, 720),
        "float32",
        "quantile_loss gaussian_nll_loss squared_log_error absolute_percentage_error",
    ),
    ((1024, 20000), "float32", "poisson_nll_loss"),
    # Binary masks, and RetinaNet's anchors on COCO.
    (
        (32, 512, 512),
        "float32",
        """sigmoid_binary_cross_entropy binary_dice_loss hinge_loss perceptron_loss
        sparsemax_loss""",
    ),
    ((4, 120087, 80), "bfloat16", "sigmoid_focal_loss sigmoid_binary_cross_entropy"),
    # Segmentation: of organs, and of Cityscapes.
    ((8, 512, 512, 8), "float32", "dice_loss multiclass_generalized_dice_loss"),
    ((4, 512, 1024, 19), "bfloat16", "dice_loss softmax_focal_loss"),
    # ImageNet's classes, and lists to rank.
    (
        (4096, 1000),
        "float32",
        """softmax_cross_entropy_with_integer_labels softmax_cross_entropy
        safe_softmax_cross_entropy cross_entropy poly_loss_cross_entropy make_fenchel_young_loss
        kl_divergence generalized_kl_divergence convex_kl_divergence multiclass_hinge_loss
        multiclass_perceptron_loss multiclass_sparsemax_loss nll_loss softmax_focal_loss""",
    ),
    ((8192, 200), "float32", "ranking_softmax_loss"),
    # Distilling a language model, and training GPT-2.
    (
        (4096, 32768),
        "float32",
        "softmax_cross_entropy kl_divergence kl_divergence_with_log_targets",
    ),
    ((8, 1024, 50257), "bfloat16", "softmax_cross_entropy_with_integer_labels"),
    (
        (8192, 768, 50257),
        "bfloat16",
        "linear_softmax_cross_entropy linear_token_statistics linear_distillation_loss",
    ),
    # BERT's embeddings of tokens and of sentences, and SimCLR's projections.
    ((65536, 768), "float32", "cosine_distance cosine_similarity"),
    ((4096, 768), "bfloat16", "cosine_distance triplet_margin_loss"),
    ((4096, 128), "float32", "ntxent supervised_contrastive_loss"),
    # Pairs of images and captions, and a weather model's ensemble on a grid of one degree.
    ((8192, 512), "bfloat16", "clip_loss siglip_loss"),
    ((181, 360, 50), "float32", "crps"),
    # Ten seconds of speech in wav2vec 2.0.
    ((32, 500, 32), "float32", "ctc_loss ctc_loss_with_forward_probs"),
    # Generators of a time series' next value, of MNIST and of CIFAR.
    ((4096, 10), "float32", "invariant_statistical_loss"),
    ((1000, 10, 784), "float32", "sliced_invariant_statistical_loss"),
    ((512, 10, 3072), "float32", "sliced_invariant_statistical_loss"),
    (
        (1000, 784),
        "float32",
        "pooled_invariant_statistical_loss rank_divergence sliced_wasserstein_distance",
    ),
    ((1280, 2), "float32", "energy_distance"),
    # A 3 × 3 convolution of SN-GAN's discriminator.
    ((512, 2304), "float32", "spectral_norm spectral_normalize power_iteration"),
]
_QUICK_SIDES = 6, 10, 7, 5


def cases(quick: bool) -> list[Case]:
    by_label = {}
    for shape, dtype, names in _USES:
        shape = tuple(map(min, shape, _QUICK_SIDES)) if quick else shape
        for name in names.split():
            label = f"{name} {'x'.join(map(str, shape))} {dtype}"
            by_label[label] = beside_peer(label, name, shape, dtype)
    return list(by_label.values())
