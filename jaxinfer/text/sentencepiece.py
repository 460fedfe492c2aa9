"""Turns a SentencePiece vocabulary into a `tokenizers` one, so that everything above sees one kind of tokenizer."""

from collections.abc import Sequence
from enum import IntEnum

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

SPACE = "▁"


class PieceType(IntEnum):
    """SentencePiece's numbering, which GGUF shares."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def backend_from_pieces(
    pieces: Sequence[str],
    scores: Sequence[float],
    types: Sequence[int],
    *,
    add_prefix_space: bool = True,
    space_after_special_tokens: bool = True,
    unigram: bool = False,
    cleanup: Sequence[normalizers.Normalizer] = (),
    merges: list[tuple[str, str]] | None = None,
) -> tokenizers.Tokenizer:
    """It adds no BOS; see `wrap_in_special_tokens`. Given `merges`, it has no use for `scores`."""
    unknown_id = next((id_ for id_, kind in enumerate(types) if kind == PieceType.UNKNOWN), None)
    byte_fallback = any(kind == PieceType.BYTE for kind in types)
    model: models.Model
    if unigram:
        model = models.Unigram(list(zip(pieces, map(float, scores), strict=True)), unknown_id, byte_fallback)
    else:
        vocab = {piece: id_ for id_, piece in reversed(list(enumerate(pieces)))}
        unknown = None if unknown_id is None else pieces[unknown_id]
        merges = _merges(vocab, scores, types) if merges is None else merges
        model = models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=byte_fallback)

    backend = tokenizers.Tokenizer(model)
    prefix = [normalizers.Prepend(SPACE)] if add_prefix_space and space_after_special_tokens else []
    backend.normalizer = normalizers.Sequence([*cleanup, *prefix, normalizers.Replace(" ", SPACE)])
    if add_prefix_space and not space_after_special_tokens:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False)
    strip = [decoders.Strip(" ", left=1)] if add_prefix_space else []
    backend.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    backend.add_tokens(
        [
            AddedToken(piece, special=kind != PieceType.USER_DEFINED, normalized=False)
            for piece, kind in zip(pieces, types, strict=True)
            if piece and kind in (PieceType.UNKNOWN, PieceType.CONTROL, PieceType.USER_DEFINED)
        ]
    )
    return backend


def backend_from_proto(
    serialized: bytes, *, add_prefix_space: bool | None = None, space_after_special_tokens: bool = True
) -> tokenizers.Tokenizer:
    """From the contents of a `tokenizer.model`."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

    proto = ModelProto.FromString(serialized)
    if not proto.pieces or proto.trainer_spec.model_type not in (TrainerSpec.BPE, TrainerSpec.UNIGRAM):
        raise ValueError("it holds no BPE or unigram vocabulary")
    spec = proto.normalizer_spec
    cleanup: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        cleanup.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        cleanup += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
    return backend_from_pieces(
        [piece.piece for piece in proto.pieces],
        [piece.score for piece in proto.pieces],
        [piece.type for piece in proto.pieces],
        add_prefix_space=spec.add_dummy_prefix if add_prefix_space is None else add_prefix_space,
        space_after_special_tokens=space_after_special_tokens,
        unigram=proto.trainer_spec.model_type == TrainerSpec.UNIGRAM,
        cleanup=cleanup,
    )


def _merges(vocab: dict[str, int], scores: Sequence[float], types: Sequence[int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the best piece, so every way to split a piece is a merge."""
    ranked = [
        (-scores[id_], -cut, id_, piece[:cut], piece[cut:])
        for piece, id_ in vocab.items()
        if types[id_] in (PieceType.NORMAL, PieceType.USER_DEFINED)
        for cut in range(1, len(piece))
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]
    # Among equal scores (runs of spaces) the longest left part goes first, which is to merge from the left.
    return [(left, right) for *_, left, right in sorted(ranked)]
