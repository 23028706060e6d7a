import type { VNode } from "preact";
import type { LetterView } from "../../protocol.ts";
import { plural } from "../format.ts";
import { Notice } from "../parts/basics.tsx";
import { Dialog } from "../parts/dialog.tsx";
import { EventDetails, Facts, Text } from "../parts/event-details.tsx";
import { useAnswer } from "../use-answer.ts";

interface LetterDrawerProps {
  group: string;
  /** As the list has it, with its data cut short. */
  listed: LetterView;
  /** A letter that has left the list is asked for again, since it may be gone. */
  isListed: boolean;
  actions: VNode | false;
  outcome: VNode;
  onClose(): void;
}

export function LetterDrawer({ group, listed, isListed, actions, outcome, onClose }: LetterDrawerProps): VNode {
  const { value, problem } = useAnswer<LetterView>("letter", { group, id: listed.id }, { once: true, round: isListed });
  const { id, event, error, reason, attempts, failedAt, parked, behind } = value ?? listed;
  const facts = { Group: group, Reason: reason, Code: error.code, Attempts: attempts, Failed: failedAt };
  return (
    <Dialog kind="drawer" title="Dead letter" actions={actions} news={outcome} onClose={onClose}>
      {problem && (
        <Notice tone="warn" role="alert">
          {problem}
        </Notice>
      )}
      <p class="notice bad">
        <span>
          <strong>{error.name}:</strong> {error.message}
        </span>
      </p>
      {parked && (
        <Notice tone="warn">
          <strong>Its key is parked, with {plural(behind, "event")} behind it.</strong> A replay runs this event first,
          and then the later ones. A drop runs them without it.
        </Notice>
      )}
      <Facts facts={{ ...facts, "Letter id": id }} />
      {error.stack && <Text title="Stack trace" text={error.stack} />}
      <EventDetails event={event} />
    </Dialog>
  );
}
