// This replaces the score function of Sphinx's search. PROMINENCE comes from search_ranking.py.
Scorer.score = ([page, title, anchor, description, score, file, kind]) => {
  const query = new URLSearchParams(window.location.search).get("q").toLowerCase();
  const words = splitQuery(query).filter((word) => !stopwords.has(word));
  if (kind === "object") {
    const isNamed = title.toLowerCase().split(".").at(-1) === words.at(-1);
    return isNamed ? Number.MAX_VALUE : 0;
  }

  // A word that the search matched only in part has less weight than any whole word.
  const stemmer = new Stemmer();
  const weights = new Map(Object.entries(PROMINENCE[page]));
  return words.reduce((product, word) => product * (weights.get(stemmer.stemWord(word)) ?? 0.001), 1);
};
