import type { DeadLetter, DeadLetters, LetterChoice, LetterFilter, ParkedCounts } from "../index.ts";
import { explain } from "../support/describe.ts";
import { showable } from "../support/showable.ts";
import { type GlobalOptions, withBus } from "./connect.ts";
import { dataAsText, letterAsJson, whyDead } from "./event.ts";
import { checkAllFound, Failure, failureOf } from "./failure.ts";
import { type ListingOptions, printListing } from "./listing.ts";
import { withProgress } from "./progress.ts";
import { confirm, interruptibly, printResult } from "./terminal.ts";
import { counted, fields, parkedKeys, shortKey, toSeconds } from "./text.ts";

type DeadOptions = GlobalOptions & LetterFilter;

function filterOf({ type, key, error, parked }: LetterFilter): LetterFilter | undefined {
  return (type ?? key ?? error ?? parked) === undefined ? undefined : { type, key, error, parked };
}

function rowOf(letter: DeadLetter): (string | number)[] {
  const { id, failedAt, event, attempts, parked, behind } = letter;
  const key = shortKey(event.key);
  return [id, toSeconds(failedAt), event.type, key, parked ? "yes" : "no", behind, attempts, whyDead(letter)];
}

export function list(group: string, options: DeadOptions & ListingOptions): Promise<void> {
  const filter = filterOf(options);
  return withBus(options, (bus) =>
    printListing(options, {
      read: (page) => bus.deadLetters(group).list({ ...filter, ...page }),
      head: ["ID", "FAILED AT", "TYPE", "KEY", "PARKED", "BEHIND", "ATTEMPTS", "ERROR"],
      rowOf,
      asJson: letterAsJson,
      none: `No dead letters${filter ? " match" : ""}.`,
    }),
  );
}

function describeLetter({ id, event, reason, error, attempts, failedAt, parked, behind }: DeadLetter): string[] {
  const section = (title: string, text: string): string[] => [
    "",
    title,
    ...text.split(/\r?\n/).map((line) => `  ${line}`),
  ];
  const summary = `${error.name}: ${error.message}`;
  return [
    ...fields({
      Letter: id,
      "Failed at": failedAt,
      Reason: reason,
      Code: error.code,
      Cause: error.cause && explain(error.cause),
      Attempts: attempts,
      Event: event.id,
      Type: event.type,
      Key: event.key,
      Parked: parked
        ? `yes, with ${counted(behind, "event")} behind it. Replay or drop this letter to free the key.`
        : "no",
      Version: event.version,
      Revision: event.revision > 1 ? event.revision : undefined,
      Source: event.source,
      Published: event.time,
      Correlation: event.correlationId === event.id ? undefined : event.correlationId,
      Trace: event.traceparent,
      Metadata: Object.keys(event.metadata).length > 0 ? JSON.stringify(showable(event.metadata)) : undefined,
    }),
    ...section("Error", error.stack?.includes(error.message) ? error.stack : `${summary}\n${error.stack ?? ""}`.trim()),
    ...section("Data", dataAsText(event, 2)),
  ];
}

export function show(group: string, id: string, options: GlobalOptions): Promise<void> {
  return withBus(options, async (bus) => {
    const letter = await bus.deadLetters(group).get(id);
    if (!letter) throw new Failure("NOT_FOUND", `Group "${group}" has no dead letter "${id}". See lanebus dead list.`);
    const json = { ...letterAsJson(letter), bodyBase64: Buffer.from(letter.body).toString("base64") };
    await printResult(options, json, ...describeLetter(letter));
  });
}

function choiceOf(ids: readonly string[], options: DeadOptions): LetterChoice {
  const filter = filterOf(options);
  if (ids.length > 0 && (filter || options.all))
    throw new Failure("USAGE", "Give ids, or --all or a filter; not both.");
  if (ids.length > 0) return [...new Set(ids)];
  if (filter || options.all) return filter ?? "all";
  throw new Failure(
    "USAGE",
    "Choose the letters: give their ids, --all, or any of --type, --key, --error and --parked.",
  );
}

async function parkedBy(letters: DeadLetters, ids: readonly string[]): Promise<ParkedCounts> {
  const counts = { keys: 0, events: 0 };
  for (const id of ids) {
    const letter = await letters.get(id);
    if (letter?.parked) counts.keys++;
    counts.events += letter?.behind ?? 0;
  }
  return counts;
}

const WORDS = { replay: ["Replaying", "Replayed"], drop: ["Dropping", "Dropped"] } as const;

function take(action: keyof typeof WORDS, group: string, ids: readonly string[], options: DeadOptions): Promise<void> {
  const choice = choiceOf(ids, options);
  const [doing, did] = WORDS[action];
  let freed: ParkedCounts = { keys: 0, events: 0 };
  const outcome = (count: number): string => {
    const frees = freed.keys > 0 ? ` That frees ${parkedKeys(freed)}, once an instance of the group reads it.` : "";
    return `${did} ${counted(count, "dead letter")} of group "${group}".${frees}`;
  };
  return withBus(options, async (bus) => {
    const letters = bus.deadLetters(group);
    let chosen = choice;
    let size = Array.isArray(choice) ? choice.length : undefined;
    let parked: ParkedCounts | undefined;
    /** Fixes the choice to the letters that it counts. Only for a question or a bar, since it may read every letter. */
    const total = async (): Promise<number> => {
      if (size !== undefined) return size;
      const filter = filterOf(options);
      const snapshot = await letters.snapshot(filter);
      [size, parked, chosen] = [snapshot.count, snapshot.parked, { ...filter, asOf: snapshot.asOf }];
      return size;
    };
    if (action === "drop") {
      const whose = `of group "${group}" in namespace "${options.namespace}"`;
      await confirm(options, async () => {
        const deletion = `${counted(await total(), "dead letter")} ${whose} will be deleted for good.`;
        parked ??= await parkedBy(letters, [...new Set(ids)]);
        if (parked.keys === 0) return deletion;
        return `${deletion} That frees ${parkedKeys(parked)}. A key then goes on without its dropped event.`;
      });
    }
    let done = 0;
    const run = async (advance: (done: number) => void, signal: AbortSignal): Promise<number> => {
      const onProgress = (count: number, freedSoFar: ParkedCounts): void => {
        [done, freed] = [count, freedSoFar];
        advance(count);
      };
      const count = await letters[action](chosen, { onProgress, signal });
      if (signal.aborted) throw new Failure("INTERRUPTED", "Interrupted.");
      return count;
    };
    const count = await withProgress(doing, total, (advance) => interruptibly((signal) => run(advance, signal))).catch(
      (error: unknown) => {
        const { code, message } = failureOf(error);
        throw done > 0 ? new Failure(code, `${message} ${outcome(done)} The rest are still there.`) : error;
      },
    );
    await printResult(options, { group, [did.toLowerCase()]: count, freed }, outcome(count));
    checkAllFound("dead letter", choice, count);
  });
}

export const replay = take.bind(undefined, "replay");
export const drop = take.bind(undefined, "drop");
