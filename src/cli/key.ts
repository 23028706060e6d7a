import type { DeadLetter, KeyInGroup } from "../index.ts";
import { describe, printable } from "../support/describe.ts";
import {
  hasKey,
  instanceLabel,
  STATE_LABELS,
  whatWaits,
  whereAbsent,
  whyInState,
  whySagasUnread,
} from "../ui/words.ts";
import { type GlobalOptions, withBus } from "./connect.ts";
import { letterAsJson, whyDead } from "./event.ts";
import { sagaLines } from "./sagas.ts";
import { printResult, screenWidth } from "./terminal.ts";
import { counted, digits, duration, fields, table, toSeconds } from "./text.ts";

const FORMATS = { plural: counted, duration };

function letterRow(letter: DeadLetter): string[] {
  return [letter.id, toSeconds(letter.failedAt), letter.event.type, letter.parked ? "yes" : "no", whyDead(letter)];
}

function section(found: KeyInGroup): string[] {
  const { group, state, instance, letters, dead, saga } = found;
  const lines = fields({
    Group: group,
    State: STATE_LABELS[state],
    Why: whyInState(found, FORMATS),
    Events: whatWaits(found, FORMATS),
    Instance: instance && instanceLabel(instance),
    "Dead letters": digits(dead) + (letters.length < dead ? `, of which ${letters.length} are shown` : ""),
  });
  const head = ["LETTER", "FAILED AT", "TYPE", "PARKED", "ERROR"];
  if (letters.length > 0) lines.push("", ...table(head, letters.map(letterRow), screenWidth()));
  if (saga) lines.push("", "Saga state:", ...sagaLines(saga));
  return lines;
}

export function key(name: string, options: GlobalOptions): Promise<void> {
  return withBus(options, async (bus) => {
    const groups = await bus.findKey(name);
    const sections = groups.filter(hasKey).map(section);
    const storeHint = bus.describe().hasStore ? "" : " For saga states, give the store with --store.";
    if (sections.length === 0) sections.push([`Nothing was found of key ${describe(name)}.${storeHint}`]);
    const sagasUnread = whySagasUnread(groups);
    if (sagasUnread) sections.push([printable(sagasUnread)]);
    sections.push(whereAbsent(groups.filter((each) => !hasKey(each))));
    const lines = sections.flatMap((each) => (each.length > 0 ? ["", ...each] : [])).slice(1);
    const asJson = groups.map((each) => ({ ...each, letters: each.letters.map(letterAsJson) }));
    await printResult(options, { key: name, groups: asJson }, ...lines);
  });
}
