"""Programs that define `learner` and may redefine `data`. `«a|b»` is a before an edit, and b after it.

As a script, it sweeps every unedited one into a folder of its own: python edited_learners.py FOLDER
"""

import contextlib
import importlib.util
import re
import sys
import types
import warnings
from pathlib import Path

import joblib

import genbound_jax as gb

DESIGN = gb.draw_design(0, pool_size=60, n=16, k1=2, k2=2)
START = """
import argparse, collections, configparser, copy, dataclasses, enum, functools, importlib, json, os
import pathlib, random, re, sys, types
import numpy as np, pandas as pd, scipy.sparse, scipy.stats, sklearn
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold, RandomizedSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

y = np.arange(60) % 2
x = np.sin(np.arange(180.0) ** 2).reshape(60, 3) + y[:, None]
data = x, y

def ridge(penalty):
    def fit(seed, train):
        return np.linalg.solve(train[0].T @ train[0] + penalty() * np.eye(3), train[1] @ train[0])
    return fit, lambda weights, samples: samples[0] @ weights

def module(name, text):
    path = pathlib.Path(*name.split(".")).with_suffix(".py")
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    importlib.invalidate_caches()
"""
TORCH = """
import torch
torch.manual_seed(0)
template = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(0.5), torch.nn.Linear(4, 1))
def fit(seed, train):
    net = copy.deepcopy(template)
    ((net(torch.tensor(train[0]).float())[:, 0] - torch.tensor(train[1])) ** 2).mean().backward()
    for weights in net.parameters():
        weights.data -= 0 if weights.grad is None else 0.1 * weights.grad
    return net.eval()
learner = fit, lambda net, samples: net(torch.tensor(samples[0]).float())
"""
RETRAINED = "again gives other outputs"

# By name: the program, and what the refusal must say.
EDITS = {
    "constant": ("learner = ridge(lambda: «1|2»)", "penalty -> its code"),
    "operator": ("A = 3\nlearner = ridge(lambda: A «+|-» 1)", "its code"),
    "global": ("RATE = «1|2»\nlearner = ridge(lambda: RATE)", "-> RATE)"),
    "last digits": ("RATE = «1.0|1.0 + 1e-12»\nlearner = ridge(lambda: RATE)", "-> RATE)"),
    "default": ("learner = ridge(lambda rate=«1|2»: rate)", "its defaults"),
    "keyword default": ("learner = ridge(lambda *, rate=«1|2»: rate)", "['rate']"),
    "closure": ("learner = ridge((lambda rate: lambda: rate)(«1|2»))", "-> rate)"),
    "helper": ("def helper(): return «1|2»\nlearner = ridge(lambda: helper())", "helper -> its code"),
    "cached helper": ("helper = functools.cache(lambda: «1|2»)\nlearner = ridge(helper)", "wrapped"),
    "wrapped partial": (
        "def f(rate): return rate\n"
        "learner = ridge(functools.update_wrapper(functools.partial(f, rate=«1|2»), f))",
        "-> rate)",
    ),
    "flags": (
        "args = argparse.Namespace(rate=«1|2», pid=os.getpid())\nlearner = ridge(lambda: args.rate)",
        "args.rate",
    ),
    "dict": ("config = {'rate': «1|2», 'b': 0}\nlearner = ridge(lambda: config['rate'])", "config['rate']"),
    "dict of attributes": (
        "class C(dict): __getattr__ = dict.__getitem__\nc = C(rate=«1|2»)\nlearner = ridge(lambda: c.rate)",
        "-> c)",
    ),
    "keys of a dict": ("keys = {«1|2»: 0}.keys()\nlearner = ridge(lambda: sum(keys))", "-> keys)"),
    "order of steps": (
        "steps = dict([('a', abs), ('b', lambda v: v + 3)][::«1|-1»])\n"
        "learner = ridge(lambda: functools.reduce(lambda v, f: f(v), steps.values(), -2))",
        "-> steps)",
    ),
    "order of numbers": (
        "rates = dict([('a', 1), ('b', 2)][::«1|-1»])\nlearner = ridge(lambda: next(iter(rates.values())))",
        RETRAINED,
    ),
    "set of words": ("words = {'a', 'b', '«c|cc»'}\nlearner = ridge(lambda: len(''.join(words)))", "words"),
    "dict from a set": (
        "sizes = {word: len(word) for word in {'a', 'b', 'c', '«d|dd»'}}\n"
        "learner = ridge(lambda: sum(sizes.values()))",
        "sizes",
    ),
    "array": ("table = np.arange(«3|4»)\nlearner = ridge(lambda: table.sum())", "table"),
    "mask": ("table = np.ma.array([1, 2], mask=[0, «0|1»])\nlearner = ridge(lambda: table.sum())", "table"),
    "dataclass": (
        "@dataclasses.dataclass\nclass C: rate: int = «1|2»\nlearner = ridge(lambda: C().rate)",
        "C.rate",
    ),
    "slots": (
        "class C: __slots__ = ['rate']\nc = C()\nc.rate = «1|2»\nlearner = ridge(lambda: c.rate)",
        "-> c)",
    ),
    "property": ("class C: rate = property(lambda _: «1|2»)\nlearner = ridge(lambda: C().rate)", "C.rate"),
    "base class": (
        "class A:\n  def rate(self): return «1|2»\nclass B(A): pass\nlearner = ridge(B().rate)",
        "its code",
    ),
    "enum": ("E = enum.IntEnum('E', 'A B')\nkind = E.«A|B»\nlearner = ridge(lambda: int(kind))", "kind"),
    "pattern": ("r = re.compile('«a|a+»')\nlearner = ridge(lambda: len(r.findall('aa')))", "-> r)"),
    "index of a series": (
        "rates = pd.Series([1, 2], index=«[0, 1]|[1, 0]»)\nlearner = ridge(lambda: rates[0])",
        "rates",
    ),
    "dotted setting": (
        "module('pack.settings', 'RATE = 1')\nimport pack.settings\npack.settings.RATE = «1|2»\n"
        "learner = ridge(lambda: pack.settings.RATE)",
        "pack.settings.RATE",
    ),
    "edited module": (
        "module('models', 'def rate(): return «1|22»')\nimport models\n"
        "learner = ridge(lambda: models.rate())",
        "models.rate -> its code",
    ),
    "import inside": (
        "module('late', 'RATE = «1|22»')\ndef rate():\n  import late\n  return late.RATE\n"
        "learner = ridge(rate)",
        "late.py",
    ),
    "name in a string": ("RATE = «1|2»\nlearner = ridge(lambda: globals()['RATE'])", RETRAINED),
    "file": (
        "path = pathlib.Path('c.json')\npath.write_text('«1|2»')\n"
        "learner = ridge(lambda: json.loads(path.read_text()))",
        "c.json",
    ),
    "parsed file": (
        "c = configparser.ConfigParser()\nc.read_string('[a]\\nrate = «1|2»')\n"
        "learner = ridge(lambda: c.getint('a', 'rate'))",
        "['rate']",
    ),
    "environment": (
        "os.environ['EDITED_RATE'] = '«1|2»'\nlearner = ridge(lambda: int(os.environ['EDITED_RATE']))",
        RETRAINED,
    ),
    "installed module": ("json.RATE = «1|2»\nlearner = ridge(lambda: json.RATE)", RETRAINED),
    "global generators": ("learner = ridge(lambda: random.random() + np.random.rand() * «1|2»)", "its code"),
    "generator object": (
        "rng = np.random.default_rng(os.getpid())\nlearner = ridge(lambda: rng.«random|exponential»())",
        "its code",
    ),
    "distribution": ("law = scipy.stats.uniform(«1|2»)\nlearner = ridge(lambda: law.rvs())", "law.args"),
    "log": ("log = [os.getpid()]\nlearner = ridge(lambda: log.append(0) or «1|2»)", "its code"),
    "predict": ("learner = ridge(lambda: 1)[0], lambda w, s: s[0] @ w > «0.5|0.5001»", "predict -> its code"),
    "hyper-parameter": ("learner = Ridge(«1|2»), None", "estimator.alpha"),
    "class": ("learner = «Ridge|KNeighborsRegressor»(), None", "estimator.__class__"),
    "method": ("learner = ExtraTreesClassifier(2), '«predict|predict_proba»'", "changed: predict"),
    "fixed generator": (
        "learner = ExtraTreesClassifier(2, random_state=np.random.RandomState(«1|2»)), None",
        "estimator.random_state",
    ),
    "NumPy function": ("learner = make_pipeline(FunctionTransformer(np.«tanh|cos»), Ridge()), None", ".func"),
    "frozen step": (
        "learner = make_pipeline(FrozenEstimator(StandardScaler().fit(x[:«9|20»])), Ridge()), None",
        "mean_",
    ),
    "random search": (
        "law = scipy.stats.loguniform(1, «9|99»)\n"
        "learner = RandomizedSearchCV(Ridge(), {'alpha': law}, n_iter=1, cv=2), None",
        "param_distributions['alpha']",
    ),
    "splitter": (
        "learner = GridSearchCV(Ridge(), {'alpha': [1]}, cv=KFold(«2|3», shuffle=True)), None",
        "cv.n_splits",
    ),
    "fitted search": (
        "search = GridSearchCV(Ridge(), {'alpha': [«1|2»]}, cv=2).fit(x, y)\n"
        "learner = ridge(lambda: abs(search.predict(x[:1])[0]))",
        "search",
    ),
    "fitted forest": (
        "forest = ExtraTreesClassifier(2, random_state=«0|1»).fit(x, y)\n"
        "learner = ridge(lambda: forest.apply(x).mean())",
        "forest",
    ),
    "fitted vectorizer": (
        "words = TfidfVectorizer(stop_words='english').fit(['good film', '«bad|good» plot'])\n"
        "learner = ridge(lambda: words.transform(['good film']).max())",
        "words",
    ),
    "one value": ("x[9:, 0] += «0|1e-9»\nlearner = Ridge(), None", "other data"),
    "labels": ("data = x, «y|1 - y»\nlearner = Ridge(), None", "other data"),
    "dtype": ("data = x.astype('«f8|f4»'), y\nlearner = Ridge(), None", "other data"),
    "column's dtype": (
        "data = pd.DataFrame(y).astype('«int|category»'), y\nlearner = Ridge(), None",
        "other data",
    ),
    "order of categories": (
        "data = pd.DataFrame({'a': pd.Categorical(y, «[0, 1]|[1, 0]»)}), y\nlearner = Ridge(), None",
        "other data",
    ),
    "index": ("data = pd.DataFrame(x, index=x[:, «0|1»]), y\nlearner = Ridge(), None", "other data"),
    "column names": (
        "data = pd.DataFrame(x, columns=[*'«abc|cba»']), y\nlearner = Ridge(), None",
        "other data",
    ),
    "sparse": ("data = scipy.sparse.coo_array(x > «1|0.9») * 1.0, y\nlearner = Ridge(), None", "other data"),
    "texts": (
        "data = [f'«so|no» w{v}' for v in y], y\nlearner = make_pipeline(TfidfVectorizer(), Ridge()), None",
        "other data",
    ),
}
if importlib.util.find_spec("torch"):
    EDITS |= {
        "frozen layer": (TORCH + "template[0].requires_grad_(«True|False»)", "template._modules['0']"),
        "dropout": (TORCH + "template[1].p = «0.5|0.1»", "['1'].p"),
        "evaluation mode": (TORCH + "template.train(«True|False»)", "training"),
    }


def sweep(name, out, edited=False):
    """Runs one of the programs in the folder that holds `out`, as a script of its own would."""
    program = re.sub(r"«(.*?)\|(.*?)»", lambda choice: choice[1 + edited], EDITS[name][0])
    script, before = types.ModuleType("script"), set(sys.modules)
    out.parent.mkdir(parents=True, exist_ok=True)
    sys.path.insert(0, str(out.parent))
    try:
        with contextlib.chdir(out.parent), joblib.parallel_config(n_jobs=1):
            exec(compile(START + program, "script.py", "exec", dont_inherit=True), vars(script))
            return gb.sweep(0, *script.learner, script.data, DESIGN, jit=False, out=out)
    finally:
        sys.path.pop(0)
        for added in {"pack", "pack.settings", "models", "late"} & sys.modules.keys() - before:
            del sys.modules[added]


if __name__ == "__main__":
    warnings.filterwarnings("error", ".*digest alone")
    for number, each in enumerate(EDITS):
        sweep(each, Path(sys.argv[1]) / str(number) / "out")
