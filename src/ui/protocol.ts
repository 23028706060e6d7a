// What the handler sends and the page reads.

import type {
  BusEvent,
  DeadLetter,
  GroupSummary,
  KeyInGroup,
  ParkedCounts,
  SagaKey,
  ScheduleSummary,
} from "../index.ts";

export interface Snapshot {
  /** When the broker was read, by the server's clock, in epoch milliseconds. */
  at: number;
  groups: GroupSummary[];
  /** With a store, the bus can show sagas and schedules. */
  hasStore: boolean;
}

export interface State extends Snapshot {
  title: string | undefined;
  readOnly: boolean;
}

/** Text that may have been cut short. */
export interface Excerpt {
  text: string;
  format: "json" | "text" | "hex";
  clipped: boolean;
}

export interface EventView extends Omit<BusEvent, "data" | "metadata"> {
  data: Excerpt;
  metadata: Excerpt;
}

export interface LetterView extends Omit<DeadLetter, "event" | "body"> {
  event: EventView;
}

export interface SagaKeyView extends Omit<SagaKey, "state"> {
  state: Excerpt;
}

export interface KeyView extends Omit<KeyInGroup, "letters" | "saga"> {
  letters: LetterView[];
  saga?: SagaKeyView | undefined;
}

export interface ScheduleList {
  schedules: ScheduleSummary[];
}

export interface LetterPage {
  letters: LetterView[];
  more: boolean;
}

/** How many letters were replayed or dropped, and what they had parked. */
export interface Counted {
  count: number;
  parked: ParkedCounts;
}

/** The letters that a question is about. */
export interface Matches extends Counted {
  asOf: string;
}

/** One line of a tail. The first comes once the tail is open. */
export interface TailBatch {
  events: EventView[];
  /** Events left out since the batch before, because they came faster than anyone can read. */
  skipped: number;
  /** Whether the tail has come back, since the batch before, from an outage whose events it has missed. */
  gap: boolean;
}

export interface Refusal {
  message: string;
}
