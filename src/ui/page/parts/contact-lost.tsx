import type { VNode } from "preact";
import { useContext } from "preact/hooks";
import { clock } from "../format.ts";
import { Contact } from "../use-live.ts";
import { Notice } from "./basics.tsx";

export function ContactLost(): VNode | null {
  const { readAt, problem } = useContext(Contact);
  if (problem === undefined || readAt === undefined) return null;
  return (
    <div class="contact-lost">
      <Notice tone="bad" role="alert">
        <strong>Showing what was read at {clock(readAt)}.</strong> {problem} Trying again…
      </Notice>
    </div>
  );
}
