"""The reward of the GRPO workloads: free to compute, and different for each response."""


def variety(data_source: str, solution_str: str, ground_truth: object, extra_info: object) -> float:
    return len(set(solution_str)) / 100
