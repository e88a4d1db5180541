"""Real exports of scikit-learn models, against ONNX Runtime."""

import pickle

import numpy as np
import pytest

import opweld
from tests.frontends.onnx.converters.test_ml import assert_same
from tests.frontends.onnx.writing import peer

skl2onnx = pytest.importorskip("skl2onnx")

from skl2onnx.common.data_types import FloatTensorType, StringTensorType  # noqa: E402
from sklearn import (  # noqa: E402
    cluster,
    compose,
    ensemble,
    impute,
    linear_model,
    naive_bayes,
    neighbors,
    neural_network,
    pipeline,
    preprocessing,
    svm,
)

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.random.default_rng(0).standard_normal((150, 4), np.float32)
Y = X[:, 0] + X[:, 1] * X[:, 2]
TWO, THREE = np.where(Y > 0, 7, 3), np.array(["low", "mid", "high"])[np.digitize(Y, [-0.5, 0.5])]
OPSETS = {"": 18, "ai.onnx.ml": 3}

MODELS = {
    "logistic": (linear_model.LogisticRegression(), THREE),
    "scaled ridge": (
        pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge()),
        Y,
    ),
    "forest": (ensemble.RandomForestClassifier(11, random_state=0), THREE),
    "binary forest": (ensemble.RandomForestClassifier(3, random_state=0), TWO),
    "boosting": (ensemble.GradientBoostingClassifier(n_estimators=5), TWO),
    "histograms": (ensemble.HistGradientBoostingRegressor(max_iter=5), Y),
    "svc": (svm.SVC(probability=True, random_state=0), THREE),
    "svr": (svm.SVR(), Y),
    "mlp": (neural_network.MLPClassifier((5,), max_iter=5, random_state=0), THREE),
    "knn": (neighbors.KNeighborsClassifier(3), THREE),
    "kmeans": (cluster.KMeans(3, n_init=1, random_state=0), None),
    "bayes": (naive_bayes.GaussianNB(), TWO),
    "isolation": (ensemble.IsolationForest(n_estimators=2, random_state=0), None),
}


def compare(exported, *feeds):
    ours, theirs = opweld.InferenceSession(exported.SerializeToString()), peer(exported)
    ours.program.freeze()
    for feed in feeds:
        assert_same(ours.run(None, feed), theirs.run(None, feed))
    for side in ("get_inputs", "get_outputs"):
        types = [[(arg.name, arg.type) for arg in getattr(s, side)()] for s in (ours, theirs)]
        assert types[0] == types[1]
    return ours.program


@pytest.mark.parametrize("name", MODELS)
def test_estimators(name):
    estimator, y = MODELS[name]
    exported = skl2onnx.to_onnx(estimator.fit(X, y), X[:1], target_opset=OPSETS)
    compare(exported, {"X": X[::-1] * np.float32(1.1)}, {"X": X[:1] + np.float32(0.1)})


def test_columns_of_text_and_a_pickle():
    words = np.random.default_rng(1).choice(["red", "green", "blå"], (len(X), 2)).astype(object)
    columns = compose.make_column_transformer(
        (impute.SimpleImputer(), [0, 1, 2, 3]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [4, 5]),
        (preprocessing.OrdinalEncoder(), [4, 5]),
    )
    fitted = pipeline.make_pipeline(columns, linear_model.LogisticRegression())
    fitted.fit(np.hstack([X, words]), THREE)
    types = [("x", FloatTensorType([None, 4])), ("words", StringTensorType([None, 2]))]
    exported = skl2onnx.convert_sklearn(fitted, initial_types=types, target_opset=OPSETS)
    feed = {"x": np.where(X > 1, np.nan, X), "words": np.where(X[:, :2] > 1, "new", words)}
    program = compare(exported, feed, {"x": X[:1], "words": words[:1].astype(str)})
    again = pickle.loads(pickle.dumps(program))
    assert_same(list(again.run(feed).values()), list(program.run(feed).values()))
