"""How well a linear classifier reads classes from features: LiLa-Net's Table VI."""

from typing import NamedTuple

import numpy as np
from joblib import parallel_config
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from mlpcm_jax.runtime.checks import require

_PENALTIES = (0.001, 0.003, 0.01, 0.03, 0.1)
_FOLDS = 3
_NOISE_FLOOR = 0.05  # Added to each variance of the standardised features, before whitening.
_MOST_FOR_GRAM = 12_000


class Probe(NamedTuple):
    accuracy: float
    """On the test shapes, as a fraction."""
    c: float
    cross_validated: float
    """The accuracy at `c` on held-out training shapes, by which to choose between encoders. NaN without enough."""


def linear_svm(train: np.ndarray, train_labels: np.ndarray, test: np.ndarray, test_labels: np.ndarray) -> Probe:
    """Features (count, C) and labels (count,). Scaling, and C by cross-validation, come from training shapes alone."""
    sizes = np.unique(train_labels, return_counts=True)[1]
    require(len(sizes) > 1, "a linear SVM needs training shapes of at least 2 classes")
    require(len(np.unique(test_labels)) > 1, "a linear SVM's accuracy needs test shapes of at least 2 classes")
    unknown = np.setdiff1d(test_labels, train_labels)
    require(not len(unknown), f"the classes {', '.join(map(str, unknown))} have no training shapes")
    scaler = StandardScaler().fit(train)
    train, test, kernel = scaler.transform(train), scaler.transform(test), "linear"
    # Pooled features are strongly correlated. Whitening them halfway lets weak directions count, but not noise.
    variances, directions = np.linalg.eigh(train.T.astype(np.float64) @ train / len(train))
    variances = np.maximum(variances, 0) + _NOISE_FLOOR
    whiten = directions / variances**0.25 / np.sqrt(np.sqrt(variances).mean())
    train, test = train @ whiten, test @ whiten
    if len(train) <= _MOST_FOR_GRAM:  # One matrix product then replaces libsvm's own, in every fit.
        train, test, kernel = train @ train.T, test @ train.T, "precomputed"
    folds = min(_FOLDS, int(sizes.min()))
    if folds < 2:  # Too few shapes to choose by.
        machine, held_out = SVC(C=_PENALTIES[-1], kernel=kernel).fit(train, train_labels), np.nan
    else:
        splitter = StratifiedKFold(folds, shuffle=True, random_state=0)
        with parallel_config("threading"):
            search = GridSearchCV(SVC(kernel=kernel), {"C": _PENALTIES}, cv=splitter, n_jobs=2)
            machine, held_out = search.fit(train, train_labels).best_estimator_, search.best_score_
    return Probe(float(machine.score(test, test_labels)), machine.C, float(held_out))
