"""Work that no loader setting can spare, and what the user can do about it."""

from autotune.findings.kind import Kind

_LINE = "{share:.0%} of the loading, {where}: "


def _in_loading(doing: str, fix: str) -> Kind:
    return Kind(_LINE + "{library} " + doing, fix)


KINDS = {
    "inflates_to_seek": _in_loading(
        "inflates a compressed file from its start to reach each sample",
        "Store the files uncompressed, or one sample in each.",
    ),
    "inflates": _in_loading("inflates compressed data", "Store it uncompressed."),
    "hdf5_chunks_too_large": _in_loading(
        "inflates whole chunks of {detail} to read a small part of each",
        "Rewrite the dataset with chunks the size of one read (`chunks=`, or h5repack).",
    ),
    "hdf5_is_compressed": _in_loading(
        "inflates the dataset's chunks", "Store it uncompressed, or with a faster filter."
    ),
    "takes_pandas_rows": _in_loading(
        "indexes a table for each sample", "Take the columns out once, with to_numpy(), and index those."
    ),
    "searches_a_table": _in_loading(
        "searches a whole table for each sample", "Group its rows once, as by dict(tuple(table.groupby(key)))."
    ),
    "parses_tables": _in_loading("parses text into tables", "Convert the files once, to NumPy's format or Parquet."),
    "copies_into_tensor": _in_loading(
        "copies data into a new tensor", "Keep it in NumPy arrays, which torch.from_numpy does not copy."
    ),
    "copies_a_list": _in_loading(
        "copies a list into a tensor, number by number", "Give torch.from_numpy one array, such as from np.stack."
    ),
    "drops_columns": _in_loading(
        "decodes columns that the line then drops", "Index a table made once by select_columns({detail})."
    ),
    "decodes_video": _in_loading(
        "decodes video",
        "Seek to the clip and decode only its frames, or store the frames at the size that you train on.",
    ),
    "seeks_in_video": _in_loading(
        "decodes video from the keyframe before each seek", "Encode it with more keyframes, as by `ffmpeg -g 8`."
    ),
    "runs_a_program": Kind(
        _LINE + "it runs a child program", "Run that once beforehand, or call a library in its place."
    ),
    "resamples_audio": _in_loading("resamples audio", "Store it at the rate that you train on."),
    "decodes_audio": _in_loading("decodes audio", "Store it decoded, as NumPy arrays."),
    "decodes_pictures": _in_loading(
        "decodes or resizes pictures", "Store them no larger than you train on, or decoded."
    ),
    "resizes_pictures": _in_loading("resizes pictures", "Store them no larger than you train on."),
    "tokenises": _in_loading("tokenises text", "Tokenise once beforehand, and store the ids."),
    "waits_for_network": _in_loading(
        "waits for the network", "Copy the data to a local disk, or fetch several samples at once."
    ),
    # What the loop does
    "restarts_workers": Kind(
        "{loader} starts its workers anew in each epoch, which took {share:.0%} of the time",
        "Set persistent_workers=True, unless your loop changes the dataset between epochs.",
    ),
    "skips_batches": Kind(
        "the first {count:,} batches of {loader} had no step, and waiting for them took {share:.0%} of the time",
        "To resume, skip their indices in the sampler, or use a StatefulDataLoader.",
    ),
    "rank_waits_more": Kind(
        "rank {rank} waited for {loader} {share:.0%} of the time around batch {batch}, and rank 0 only {own:.0%}",
        "Ranks keep the slowest one's pace, so look at its storage, its cores and its part of the data.",
    ),
    "ranks_draw_alike": Kind(
        "ranks 0 and {rank} load other samples in {loader}, but draw the same random numbers for them",
        "Unless you mean that, add the rank to the seed.",
    ),
}
