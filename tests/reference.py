"""A reference loss that encodes one unpadded text at a time and shares no code with the package."""

import torch


def to_list(value):
    if value is None:
        return []
    return [value] if isinstance(value, str) else list(value)


def compute_pooled_state(model, input_ids, pooling):
    states = model(input_ids=torch.tensor([input_ids])).last_hidden_state[0]
    return {"mean": states.mean(0), "cls": states[0], "last": states[-1]}[pooling]


def normalize_vector(vector):
    return vector / vector.norm()


def compute_embedding(model, input_ids, pooling):
    return normalize_vector(compute_pooled_state(model, input_ids, pooling))


def compute_loss(model, *args, matryoshka_dims=(), **options):
    return sum(
        compute_loss_at_dim(embedding_dim, model, *args, **options)
        for embedding_dim in {model.config.hidden_size, *matryoshka_dims}
    )


def compute_loss_at_dim(
    embedding_dim,
    model,
    tokenizer,
    rows,
    all_rows=None,
    pooling="mean",
    temperature=0.05,
    symmetric=False,
    query_prompt="",
    document_prompt="",
    max_length=64,
    same_side_negatives=False,
    distillation_weight=0.0,
    teacher_temperature=1.0,
    head=None,
    bank=(),
    hard_ratio=0.5,
):
    """Each row's target is its first positive. `bank` lists texts of earlier steps, encoded with current weights."""

    def tokenize_text(text, prompt=document_prompt):
        return tuple(tokenizer(prompt + text, truncation=True, max_length=max_length)["input_ids"])

    def embed_tokens(text):
        embedding = compute_pooled_state(model, text, pooling)[:embedding_dim]
        if head is not None:
            embedding = torch.tanh(head.weight[:embedding_dim, :embedding_dim] @ embedding + head.bias[:embedding_dim])
        return normalize_vector(embedding)

    known_positives = {}
    for row in all_rows or rows:
        positives = map(tokenize_text, to_list(row["positive"]))
        known_positives.setdefault(tokenize_text(row["anchor"], query_prompt), set()).update(positives)

    anchors = [tokenize_text(row["anchor"], query_prompt) for row in rows]
    anchor_as_document = {anchor: tokenize_text(row["anchor"]) for anchor, row in zip(anchors, rows, strict=True)}
    targets = [tokenize_text(to_list(row["positive"])[0]) for row in rows]
    negatives = [[tokenize_text(text) for text in to_list(row.get("negative"))] for row in rows]
    candidates = {
        text: embed_tokens(text) for text in dict.fromkeys(targets + [t for texts in negatives for t in texts])
    }
    queries = {text: embed_tokens(text) for text in anchor_as_document}
    bank_embeddings = {text: embed_tokens(text).detach() for text in set(map(tokenize_text, bank)) - set(candidates)}

    def compute_cross_entropy(positive_score, negative_scores):
        return -(torch.stack([positive_score, *negative_scores]) / temperature).log_softmax(0)[0]

    forward_losses, reverse_losses, divergence = [], [], 0
    for row, anchor, target, row_negatives in zip(rows, anchors, targets, negatives, strict=True):
        query, document = queries[anchor], candidates[target]
        masked = known_positives[anchor] | {anchor_as_document[anchor]}
        negative_scores = [query @ embedding for text, embedding in candidates.items() if text not in masked]
        hardest = sorted(
            (query @ embedding for text, embedding in bank_embeddings.items() if text not in masked), reverse=True
        )
        negative_scores += hardest[: round(len(candidates) * hard_ratio / (1 - hard_ratio))]
        if same_side_negatives:
            for other, embedding in queries.items():
                related = (
                    anchor_as_document[other] in masked or {anchor_as_document[anchor], target} & known_positives[other]
                )
                if not related:
                    negative_scores.append(query @ embedding)
            negative_scores += [
                document @ embedding for text, embedding in candidates.items() if text not in {*masked, *row_negatives}
            ]
        forward_losses.append(compute_cross_entropy(query @ document, negative_scores))
        others = [other for other in anchors if target not in known_positives[other] | {anchor_as_document[other]}]
        negative_scores = [document @ queries[other] for other in others]
        reverse_losses.append(compute_cross_entropy(query @ document, negative_scores))
        if distillation_weight:
            teacher_scores = {target: row["pos_scores"][0]}
            for text, score in zip(row_negatives, row["neg_scores"], strict=True):
                if text not in masked:
                    teacher_scores.setdefault(text, score)
            teacher = (torch.tensor(list(teacher_scores.values())) / teacher_temperature).softmax(0)
            student = torch.stack([query @ candidates[text] / temperature for text in teacher_scores]).softmax(0)
            divergence += (teacher * (teacher / student).log()).sum() / len(rows)
    losses = forward_losses + reverse_losses if symmetric else forward_losses
    return torch.stack(losses).mean() + distillation_weight * divergence


def list_candidates(rows):
    return [text for row in rows for text in (to_list(row["positive"])[0], *to_list(row.get("negative")))]


def flatten_gradients(model):
    weights = model.parameters()
    return torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten().cpu() for w in weights])


def compute_gradient(model, *args, **options):
    model.zero_grad()
    compute_loss(model, *args, **options).backward()
    return flatten_gradients(model)


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
