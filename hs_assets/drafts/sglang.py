"""Where SGLang reads a draft's folder otherwise than vLLM does. Importing this loads no torch."""

# SGLang runs these families, by the type of their text model, with DeepSeek's code or a copy of it.
DEEPSEEK_TYPES = ("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm4_moe_lite", "glm_moe_dsa")


def eagle3_layer_list(layers: list[int], model_type: str) -> list[int]:
    """Return the list that makes SGLang give an EAGLE3 draft the outputs of these layers of the target.

    SGLang adds 1 to each entry, and captures the inputs of those layers. Its DeepSeek code adds 1 only if the first
    entry is 1. There, any other list holds the sums, in descending order so that it never starts with 1.
    """
    if model_type in DEEPSEEK_TYPES and layers[:1] != [1]:
        return sorted((layer + 1 for layer in layers), reverse=True)
    return layers
