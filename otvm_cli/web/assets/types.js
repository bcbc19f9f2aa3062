/** The JSON of the server's API. An `index` counts frames from 0; a `number` is what users type. */

/**
 * @typedef {[x: number, y: number]} Point
 * @typedef {[x0: number, y0: number, x1: number, y1: number]} Box
 * @typedef {[start: number, stop: number]} IndexRange `stop` is exclusive.
 * @typedef {string | null} SubjectName Null is the unnamed subject.
 * @typedef {"plate" | "overlay" | "alpha" | "trimap" | "composite"} View
 * @typedef {"foreground" | "background" | "unknown"} StrokeLabel
 * @typedef {"point" | "exclude" | "box" | StrokeLabel | "pan"} Tool
 */

/**
 * @typedef {object} Footage
 * @property {string} name
 * @property {number} width
 * @property {number} height
 * @property {number} rate
 * @property {number[]} numbers
 * @property {number[]} durations Seconds for which each frame is shown.
 * @property {Record<string, string[]>} export_formats The valid formats of each kind.
 * @property {number} max_upload_bytes
 */

/**
 * @typedef {object} Annotation
 * @property {SubjectName} subject
 * @property {number} index
 * @property {"define" | "replace" | "edit" | "absent" | null} role Null if a run would not use it.
 * @property {Point[]} points
 * @property {Point[]} excludes
 * @property {Box | null} box
 * @property {StrokeLabel[]} strokes
 * @property {number} candidate Counts from 1.
 * @property {number | null} candidate_count Known once the candidates were cycled.
 * @property {string | null} trimap
 */

/**
 * @typedef {object} Flag
 * @property {number} index
 * @property {string} reason
 * @property {Box | null} box
 * @property {SubjectName} subject
 */

/**
 * @typedef {object} Settings Each field but `low` and `high` is the option of that name.
 * @property {string[]} exports
 * @property {string} background
 * @property {number | null} start
 * @property {number | null} end
 * @property {number} choke
 * @property {number} feather
 * @property {number} low
 * @property {number} high
 * @property {string | null} garbage
 * @property {string | null} core
 * @property {string | null} despill
 * @property {boolean} invert
 */

/**
 * @typedef {object} Task
 * @property {number} id
 * @property {"run" | "export"} kind
 * @property {"running" | "finished" | "canceled" | "failed"} status
 * @property {number} done
 * @property {number} total
 * @property {number} seconds
 * @property {number} frames_inferred
 * @property {string | null} error
 * @property {boolean} needs_overwrite
 */

/**
 * @typedef {object} SessionState
 * @property {number} server_pid
 * @property {number} revision Changes whenever a rendered frame may change.
 * @property {{name: SubjectName, color: string}[]} subjects
 * @property {Annotation[]} annotations
 * @property {string | null} annotation_error Why a run would fail.
 * @property {boolean} can_undo
 * @property {boolean} can_redo
 * @property {Settings} settings
 * @property {IndexRange[]} current_ranges Computed from the current annotations.
 * @property {IndexRange[]} readable_ranges Computed from these or earlier annotations.
 * @property {number} proxy_frame_count The frames before this index seek without decoding.
 * @property {number[]} cuts
 * @property {Flag[]} flags
 * @property {Task | null} task
 * @property {{name: string, is_directory: boolean}[]} exported_files
 * @property {string} command
 * @property {string[]} notes
 */

/**
 * @typedef {object} FrameInfo
 * @property {"current" | "stale" | "preview" | "missing"} matte_status
 * @property {string | null} error
 */

export {};
