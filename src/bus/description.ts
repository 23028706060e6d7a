import type { EventDefinition } from "../event/define.ts";
import type { GroupSpec } from "../port/transport.ts";

export interface HandlerDescription {
  /** A type, or a pattern such as "ticket.*". */
  pattern: string;
  /** Undefined for a handler that was added with a string. */
  event: EventDefinition | undefined;
  /** False if it gets only what is sent to the group. */
  bound: boolean;
}

export interface GroupDescription {
  name: string;
  mode: GroupSpec["mode"];
  external: string | undefined;
  handlers: HandlerDescription[];
}

export interface BusDescription {
  service: string;
  namespace: string;
  hasStore: boolean;
  groups: GroupDescription[];
}
