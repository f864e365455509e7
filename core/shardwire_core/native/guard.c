/* Survives SIGBUS, which is raised by touching a mapped page of a file that was cut.
 *
 * A thread notes where to jump before it copies, and the handler passes on every other signal to
 * the handler that it replaced. faulthandler and torch may install theirs later, so each copy first
 * checks that ours is in front. Such a handler remembers ours, and calls or restores it. So that
 * this leads down the chain and never in a circle, each replaced handler gets another of ours.
 */

#include "loops.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#define HANDLERS 8

static struct sigaction replaced[HANDLERS];
static int used;
static pthread_key_t landing; /* a thread-local variable could allocate within the handler */

/* Tells a fault, which repeats when its handler returns, from a signal that someone sent. */
static bool is_fault(const siginfo_t *info) { return info->si_code > 0 && info->si_code < 0x80; }

static void handle(const struct sigaction *next, int number, siginfo_t *info, void *context) {
    sigjmp_buf *place = pthread_getspecific(landing);
    if (place && is_fault(info)) siglongjmp(*place, 1);
    bool is_function = next->sa_handler != SIG_DFL && next->sa_handler != SIG_IGN;
    if (is_function && !(next->sa_flags & SA_RESETHAND)) {
        if (next->sa_flags & SA_SIGINFO)
            next->sa_sigaction(number, info, context);
        else
            next->sa_handler(number);
    } else if (is_fault(info) || next->sa_handler != SIG_IGN) {
        sigaction(number, next, NULL);
        if (!is_fault(info)) raise(number);
    }
}

#define HANDLER(n)                                                        \
    static void handler_##n(int number, siginfo_t *info, void *context) { \
        handle(&replaced[n], number, info, context);                      \
    }
HANDLER(0) HANDLER(1) HANDLER(2) HANDLER(3) HANDLER(4) HANDLER(5) HANDLER(6) HANDLER(7)

static void (*const handlers[HANDLERS])(int, siginfo_t *, void *) = {
    handler_0, handler_1, handler_2, handler_3, handler_4, handler_5, handler_6, handler_7};

bool guard_arm(void) {
    struct sigaction current;
    sigset_t blocked; /* in a thread that blocks the signal, a fault ends the process */
    if (pthread_sigmask(SIG_BLOCK, NULL, &blocked) || sigismember(&blocked, SIGBUS)) return false;
    if (sigaction(SIGBUS, NULL, &current)) return false;
    for (int at = 0; at < used; at++)
        if (current.sa_sigaction == handlers[at]) return true;
    int at = 0;
    while (at < used && replaced[at].sa_handler != current.sa_handler) at++;
    if (at == HANDLERS || (!used && pthread_key_create(&landing, NULL))) return false;
    if (at == used) replaced[used++] = current;
    /* With SA_NODEFER the signal mask never changes, so a jump need not restore it. */
    struct sigaction ours = {.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK};
    ours.sa_sigaction = handlers[at];
    sigemptyset(&ours.sa_mask);
    return sigaction(SIGBUS, &ours, NULL) == 0;
}

bool guard_run(void (*work)(void *), void *argument) {
    sigjmp_buf place;
    if (sigsetjmp(place, 0)) {
        pthread_setspecific(landing, NULL);
        return false;
    }
    if (pthread_setspecific(landing, &place)) return false;
    work(argument);
    pthread_setspecific(landing, NULL);
    return true;
}
