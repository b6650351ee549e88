"""Which of three scikit-learn models leaks least? The page and the table end up in cancer/."""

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
data = load_breast_cancer(return_X_y=True)
reports = gb.study(0, models, data, loss="zero_one", n=[25, 50], k1=5, k2=20, out="cancer")
print(reports.to_frame()[["name", "n", "gap", "fast_rate_limit"]])

logistic, _, forest = (report for report in reports if report.n == 50)
print(gb.compare(forest, logistic))
print(*gb.export_reports("cancer"), sep="\n")
