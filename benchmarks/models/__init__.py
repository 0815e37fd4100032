"""Every model by name, in suites that each have a geometric mean of their own."""

from benchmarks.models import attention, dense, derivatives, images, recurrent, science, solvers, unseen
from benchmarks.models.model import Model

# The models that the GPU report, the other costs and the tests of export and CUDA use too.
CORE: dict[str, type[Model]] = {
    "gon": images.Gon,
    "wgan_lstm": recurrent.WganLstm,
    "bn_tagger": dense.BnTagger,
    "pinn": science.Pinn,
    "mlp": dense.Mlp,
    "resnet": images.ResNet,
    "transformer": attention.Transformer,
}
_FIXED_SIZE = {
    "training": {
        **CORE,
        "gaussian_process": science.GaussianProcess,
        "long_transformer": attention.LongTransformer,
        "neural_ode": science.NeuralOde,
        "gpt": attention.Gpt,
        "lstm_lm": recurrent.LstmLanguageModel,
        "unet": images.UNet,
        "force_field": science.ForceField,
        "mobilenet": images.MobileNet,
        "recommender": dense.Recommender,
        "siren": science.Siren,
    },
    "attention": {"attention_penalty": attention.AttentionPenalty, "attention_jvp": attention.AttentionJvp},
    "unseen": {
        "mixer": unseen.Mixer,
        "graph_attention": unseen.GraphAttention,
        "flow": unseen.Flow,
        "two_towers": unseen.TwoTowers,
        "radiance_field": unseen.RadianceField,
    },
}
_DERIVATIVES = {
    "jacobians": {
        "tall_jacobian": derivatives.TallJacobian,
        "batch_jacobian": derivatives.BatchJacobian,
        "weight_jacobian": derivatives.WeightJacobian,
        "hessian": derivatives.Hessian,
    },
    "tangents": {
        "dense_forward": derivatives.DenseForward,
        "dense_jvp": derivatives.DenseJvp,
        "scan_forward": derivatives.ScanForward,
        "scan_jvp": derivatives.ScanJvp,
    },
    "mapped": {
        "maml": derivatives.Maml,
        "clipping": derivatives.Clipping,
        "poisson": derivatives.Poisson,
        "jacobian_penalty": derivatives.JacobianPenalty,
    },
}
_SOLVERS = {
    "solvers": {
        "burgers_lbfgs": solvers.BurgersLbfgs,
        "fourier_operator": solvers.FourierOperator,
        "odeint_gradient": solvers.OdeintGradient,
    }
}
# The suites that each command runs.
COMMANDS: dict[str, dict[str, dict[str, type[Model]]]] = {
    "benchmarks": _FIXED_SIZE,
    "benchmarks.derivatives": _DERIVATIVES,
    "benchmarks.solvers": _SOLVERS,
}
SUITES = {name: suite for suites in COMMANDS.values() for name, suite in suites.items()}
CATALOG = {name: model for suite in SUITES.values() for name, model in suite.items()}
