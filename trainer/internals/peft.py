"""Uses PEFT's private parts."""

from collections.abc import Callable
from typing import Any


def all_linear_on(model: Any, rank: int, alpha: float) -> Any:
    """Returns PEFT's own reading of `all-linear`, which reaches the experts and routers of some families."""
    from peft import LoraConfig
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear")  # type: ignore[arg-type]
    convert_peft_config_for_transformers(config, model, None)
    return config


def read_adapted_parameters_with(read: Callable[[Any, str], Any]) -> None:
    """PEFT takes an adapter's sizes and type from the parameter, which tells neither once it is packed."""
    from peft.tuners.lora import ParamWrapper

    wrapper: Any = ParamWrapper
    wrapper.get_param = lambda self: read(self.get_base_layer(), self.parameter_name)


def expose_bias() -> None:
    """TRL reads the output layer's bias, which PEFT's wrapper for single rows doesn't pass on."""
    from peft.utils.other import TrainableTokensWrapper

    wrapper: Any = TrainableTokensWrapper
    wrapper.bias = property(lambda self: self.original_module.bias)
