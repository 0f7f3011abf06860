"""The paper's sizes on the 13 classes of ShapeNet-Vol together, without class labels (Table 3).

    uv run train.py --config=configs/shapenet_vol.py --config.data.path=ShapeNet --workdir=runs/vol

The paper gives no budget for this set, so it has as many steps as `shapenet:chair`.
"""

from ml_collections import ConfigDict

from mlpcm_jax.configs import shapenet

_CLASSES = "airplane,bench,cabinet,car,chair,display,lamp,speaker,rifle,sofa,table,phone,watercraft"


def get_config() -> ConfigDict:
    config = shapenet.get_config("chair,per_shape")
    config.origin.preset = "shapenet_vol"
    config.model.conditioning = "code"  # The paper's model reads no class.
    config.data.update(classes=_CLASSES, pool=0)
    return config
