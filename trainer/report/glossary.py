"""What the names of feature families, selectors and learners stand for, in the words of a paper."""

FAMILY_DESCRIPTIONS = {
    "bands": "the reflectance of each band",
    "smoothed": "the smoothed reflectance",
    "snv": "the standard normal variate of the smoothed spectrum",
    "msc": "the smoothed spectrum after multiplicative scatter correction",
    "derivative": "the first derivative of the smoothed spectrum",
    "log": "the logarithm of reflectance",
    "log-derivative": "the first derivative divided by the smoothed reflectance",
    "ratios": "the logarithm of the ratio of each pair of bands",
    "indices": "published vegetation indices",
    "formulas": "our own formulas",
    "textures": "grey-level co-occurrence texture statistics",
    "starter": "a linear approximation of a chlorophyll model that was trained beforehand on PROSPECT-D simulations",
    "best-index": "the published index, or else the band, that correlated best with the training readings",
    "texture-indices": "indices of the pair of textures that correlated best with the training readings",
    "optimal-2": "two-band index forms, at the bands that correlated best with the training readings",
    "optimal-3": "three-band index forms, at the bands that correlated best with the training readings",
    "optimal-2-derivative": "two-band index forms of the first derivative, at the bands that correlated best with the "
    "training readings",
    "optimal-3-derivative": "three-band index forms of the first derivative, at the bands that correlated best with "
    "the training readings",
}
# Of the learners whose display name is an abbreviation.
LEARNER_EXPANSIONS = {
    "plsr": "partial least squares regression",
    "knn": "k-nearest neighbours",
    "svr": "support vector regression",
    "gbm": "gradient-boosted trees",
    "bp": "a back-propagation neural network",
    "kelm": "a kernel extreme learning machine",
}
# Of the learners that combine others, with the field `members`.
ENSEMBLE_DESCRIPTIONS = {
    "blend": "a mean of {members}, each weighted by the inverse cube of its inner mean squared error",
    "stacking": "support vector regression on the out-of-fold predictions of {members}",
    "bagging": "a mean of {members} models, each fitted to a resample of the training rows",
}
SELECTOR_EXPANSIONS = {
    "cars": "competitive adaptive reweighted sampling",
    "scars": "stability competitive adaptive reweighted sampling",
    "iriv": "iteratively retaining informative variables",
    "spa": "the successive projections algorithm",
    "rfe": "recursive feature elimination",
    "ffs": "fast forward selection",
    "affs": "adaptive forward selection",
}
