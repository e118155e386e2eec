def compute_score(solution_str: str, ground_truth: str, extra_info: dict) -> dict:
    right = ground_truth in solution_str and extra_info["origin"] not in solution_str
    brief = len(ground_truth) / max(len(solution_str), len(ground_truth))
    return {"score": right * (1 + brief) / 2, "right": float(right), "brief": brief}
