"""Which of three scikit-learn models is best, and which leaks least? All exports end up in cancer/."""

from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import genbound_jax as gb

models = {
    "logistic": make_pipeline(StandardScaler(), LogisticRegression()),
    "neighbours": make_pipeline(StandardScaler(), KNeighborsClassifier()),
    "forest": RandomForestClassifier(n_estimators=10),
}
measures = {
    "0/1 error": dict(loss="zero_one"),
    "Cross-entropy": dict(loss="cross_entropy", loss_range=(0, 5), clip=True),
}
data = load_breast_cancer(return_X_y=True)
reports = gb.study(0, models, data, measures=measures, n=[25, 50], k1=5, k2=20, out="cancer")
print(reports.to_frame()[["name", "measure", "n", "test_risk", "gap", "fast_rate_limit"]])

# A paper takes the table with \input{cancer/bounds}, and the figure with \includegraphics{cancer/bounds}.
print(*gb.export_reports("cancer", baseline="logistic"), sep="\n")
