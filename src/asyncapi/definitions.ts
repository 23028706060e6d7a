import { isType } from "../event/names.ts";
import type { BusDescription, EventDefinition, GroupDescription } from "../index.ts";
import { isRecord } from "../support/options.ts";

interface Findings {
  readonly events: Map<string, EventDefinition>;
  readonly groups: Map<string, GroupDescription>;
  service: string | undefined;
}

/** Deep enough for `export default { events: [A, B] }`. */
const MAX_DEPTH = 4;

/** By shape, since the module may have loaded another copy of lanebus. */
function isDefinition(value: object): value is EventDefinition {
  return isRecord(value) && isType(value.type) && ["schema", "key", "version"].every((name) => name in value);
}

function descriptionOf(value: object): BusDescription | GroupDescription | undefined {
  const has = (name: string): boolean => typeof (value as Record<string, unknown>)[name] === "function";
  const isOurs = has("describe") && (has("deadLetters") || has("onBatch"));
  return isOurs ? (value as { describe(): BusDescription | GroupDescription }).describe() : undefined;
}

function isContainer(value: object): boolean {
  return Array.isArray(value) || [Object.prototype, null].includes(Object.getPrototypeOf(value));
}

/** Finds the event definitions, buses and groups among a module's exports. */
export function findDefinitions(exports: object): Findings {
  const found: Findings = { events: new Map(), groups: new Map(), service: undefined };
  const addEvent = (event: EventDefinition): void => {
    const known = found.events.get(event.type);
    const newerBy = (event.revision ?? 1) - (known?.revision ?? 1);
    if (newerBy > 0 || (newerBy === 0 && !known?.schema)) found.events.set(event.type, event);
  };
  const addGroup = (group: GroupDescription): void => {
    const handlers = [...(found.groups.get(group.name)?.handlers ?? []), ...group.handlers];
    found.groups.set(group.name, { ...group, handlers });
    for (const { event } of group.handlers) if (event) addEvent(event);
  };
  const visit = (value: unknown, depth: number): void => {
    if (typeof value !== "object" || value === null) return;
    const description = descriptionOf(value);
    if (description && "groups" in description) {
      found.service ??= description.service;
      description.groups.forEach(addGroup);
    } else if (description) addGroup(description);
    else if (isDefinition(value)) addEvent(value);
    else if (depth === 0 || (depth < MAX_DEPTH && isContainer(value))) {
      for (const member of Object.values(value)) visit(member, depth + 1);
    }
  };
  visit(exports, 0);
  return found;
}
