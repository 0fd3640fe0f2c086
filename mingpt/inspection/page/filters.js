// The filters of mingpt/sampling.py, on logits that are sorted and, in the tail, grouped.
// The highest logit is 0. Returns the probability for any logit, and how many tokens remain.
function filtered(logits, { temperature, top_k, top_p, min_p }) {
  const isGreedy = temperature === 0 || top_k === 1;
  const weightOf = (logit) => (isGreedy ? +(logit === 0) : Math.exp(logit / temperature));
  const weights = logits.map(weightOf);
  const kept = [...data.groups];
  const total = () => sum(weights.map((weight, i) => weight * kept[i]));
  const keepUntil = (budget, costOf) => {
    let floor = Infinity; // tokens that tie with the last one kept stay too
    kept.forEach((size, i) => {
      if (budget > 0) {
        kept[i] = Math.min(size, Math.ceil(budget / costOf(i)));
        budget -= size * costOf(i);
        floor = logits[i];
      } else if (logits[i] < floor) kept[i] = 0;
    });
  };
  if (top_k) keepUntil(top_k, () => 1);
  if (top_p < 1) keepUntil(top_p * total(), (i) => weights[i]);
  weights.forEach((weight, i) => { if (!weight || weight < min_p) kept[i] = 0; });
  const last = kept.findLastIndex(Boolean), keptWeight = total();
  const floor = last === kept.length - 1 ? -Infinity : logits[last];
  return {
    probabilityOf: (logit) => (logit >= floor ? weightOf(logit) / keptWeight : 0),
    candidates: sum(kept),
  };
}
