import type { ComponentChildren, VNode } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { ContactLost } from "./contact-lost.tsx";
import { Icon } from "./icon.tsx";

interface DialogProps {
  title: string;
  kind: "drawer" | "question";
  actions?: ComponentChildren;
  /** Stays in sight, above the actions. */
  news?: ComponentChildren;
  children: ComponentChildren;
  onClose(): void;
}

/** The browser's own modal, which holds the focus, closes on Escape, and gives the focus back. */
export function Dialog({ title, kind, actions, news, children, onClose }: DialogProps): VNode {
  const dialog = useRef<HTMLDialogElement>(null);
  const body = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const opener = document.activeElement as HTMLElement | null;
    dialog.current?.setAttribute("closedby", "any");
    dialog.current?.showModal();
    // The arrow keys scroll what has the focus.
    if (kind === "drawer") body.current?.focus();
    return () => queueMicrotask(() => opener?.focus({ preventScroll: true }));
  }, []);
  return (
    <dialog ref={dialog} class={kind} aria-label={title} onClose={onClose}>
      <header>
        <h2>{title}</h2>
        <button type="button" class="quiet" aria-label="Close" onClick={onClose}>
          <Icon name="close" />
        </button>
      </header>
      <ContactLost />
      <div class="body" ref={body} tabIndex={kind === "drawer" ? 0 : undefined}>
        {children}
      </div>
      {news}
      {actions && <footer>{actions}</footer>}
    </dialog>
  );
}
