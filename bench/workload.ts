import type { ChildProcess } from "node:child_process";
import type { Client, Contender, Hearing } from "./contender.ts";

export interface Figure {
  readonly value: number;
  /** What the workload's `parts` names. */
  readonly parts?: readonly number[];
}

export interface Run {
  readonly contender: Contender;
  readonly url: string;
  /** Letters and digits, unique to the run. */
  readonly name: string;
  /** A workload's clients share their queues, unless their suffixes differ, and are closed for it. */
  open(ordered: boolean, hearing?: Hearing, suffix?: string): Promise<Client>;
  /** Starts a process that runs the workload's `assist`, on the same queues. */
  startAssistant(number: number): ChildProcess;
  /** Does `work` on other queues, unless this process has already. */
  warmUp(ordered: boolean, work: (client: Client) => Promise<unknown>): Promise<void>;
  /** Lets the other processes have a turn, and resolves when it is this one's. */
  nextTurn(): Promise<unknown>;
}

export interface Workload {
  readonly unit: string;
  /** What the figures in brackets are. */
  readonly parts?: string;
  readonly better: "higher" | "lower";
  /** The most that lanebus may show, on any broker. */
  readonly limit?: number;
  /** It needs a new process, where others share one for each contender and round. */
  readonly alone?: boolean;
  /** A broker's contenders run it side by side, in short turns, so that the machine's moods fall on all alike. */
  readonly inTurns?: boolean;
  /** Too long to repeat in every round. Those that only wait run side by side. */
  readonly once?: "working" | "waiting";
  /** Runs first, in a process of its own. */
  prepare?(run: Run): Promise<void>;
  measure(run: Run): Promise<Figure>;
  /** For a workload that runs `alone`. */
  assist?(run: Run, number: number): Promise<void>;
}
